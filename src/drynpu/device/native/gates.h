// Composite operators never reach the boxed kernel under their own names. A gate stands in front of one that has to.
#pragma once

#include <string>

namespace drynpu {

// The card has one kernel for this composite, so the steps of torch's version do not count.
void run_whole(const std::string& overload);

} // namespace drynpu

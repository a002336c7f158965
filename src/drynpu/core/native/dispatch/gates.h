// A composite operator never reaches the boxed kernel under its own name, so a gate stands in front of each that the
// profile names. It stands above autograd as well, and so also sees the calls that are traced.
#pragma once

#include <string>

namespace drynpu {

// False for an operator that has a kernel on the device, since each of those asks its prefilter.
bool add_gate(const std::string& overload);

} // namespace drynpu

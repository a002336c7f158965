#pragma once

#include <string>

namespace drynpu {

// Gives every operator its npu kernel.
void register_operators();
void register_composites();
void register_autocast(const std::string& overload, const std::string& policy);

} // namespace drynpu

#pragma once

namespace drynpu {

// Gives every operator its npu kernel.
void register_operators();

} // namespace drynpu

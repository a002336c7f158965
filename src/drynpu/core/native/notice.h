// The card's notices. They go straight to stderr, past Python's `warnings`, and only rank 0 prints them.
#pragma once

#include <cstdio>
#include <cstdlib>

namespace drynpu {

inline void notice(const char* text) {
  const auto number = [](const char* variable) {
    const char* value = std::getenv(variable);
    return value ? std::atol(value) : 0;
  };
  if (number("RANK") <= 0 && number("TORCH_NPU_WARNING_DISABLE") != 1) {
    std::fprintf(stderr, "[W torch_npu] Warning: %s\n", text);
  }
}

} // namespace drynpu

// How many operators the program has computed on the device. The word is in a file that the launcher reads.
#pragma once

#include <atomic>

#include "dispatch/kernel_scope.h"

namespace drynpu {

inline std::atomic<int64_t*> operator_count{nullptr};

inline void count_operator() {
  int64_t* count = operator_count.load(std::memory_order_relaxed);
  if (count && !in_kernel()) {
    __atomic_add_fetch(count, 1, __ATOMIC_RELAXED);
  }
}

} // namespace drynpu

// Independent tasks on torch's own threads.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>

namespace drynpu {

inline int64_t divide_up(int64_t total, int64_t part) {
  return (total + part - 1) / part;
}

// Through TensorIterator: at::parallel_for is inline, and would need this library built with torch's OpenMP.
inline void for_each_task(int64_t count, bool worth_threads, c10::function_ref<void(int64_t)> task) {
  if (!worth_threads || count < 2 || at::get_num_threads() == 1) {
    for (int64_t index = 0; index < count; ++index) {
      task(index);
    }
    return;
  }
  const at::Tensor slots = at::detail::empty_cpu({count}, at::kByte);
  const char* first = static_cast<const char*>(slots.const_data_ptr());
  at::TensorIteratorConfig().add_input(slots).build().for_each(
      [&](char** data, const int64_t*, int64_t size) {
        for (int64_t index = 0; index < size; ++index) {
          task(data[0] - first + index);
        }
      },
      /*grain_size=*/1);
}

} // namespace drynpu

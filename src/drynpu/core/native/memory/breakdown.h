// What a card's memory is made of, by purpose and by the line that allocated it: at the peak, and over time.
// A block's purpose often shows only later, so a new label also corrects each moment at which the block was alive.
#pragma once

#include <ATen/core/Tensor.h>

namespace drynpu {

// A later one outranks an earlier. `findings/fit.py` has their names, in this order.
constexpr int kParts = 7;

// A block, for as long as it is charged. It lives in its allocation.
struct Holding {
  // Smaller ones are not worth a lock on every operator.
  static constexpr size_t kFrom = 128;

  struct Origin {
    int32_t line = 0, part = 0;
  } origin;
  c10::DeviceIndex card = 0;
  int64_t bytes = 0; // none while it is not counted
  int64_t requested = 0; // a block can be larger
  int64_t born = 0;
  Holding *older = nullptr, *newer = nullptr;
};

// It may call Python, so no lock may be held.
Holding::Origin origin_of(c10::DeviceIndex card, size_t bytes);
void count_in(Holding& holding, c10::DeviceIndex card, size_t bytes, size_t requested, Holding::Origin origin);
void count_out(Holding& holding);
void count_refusal(c10::DeviceIndex card, size_t needed);

// From allocator.cpp.
Holding* holding_of(const at::Tensor& tensor);

} // namespace drynpu

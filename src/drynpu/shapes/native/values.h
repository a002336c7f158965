// The numbers that take the place of data which is not there. They are always finite, so no check for overflow fires.
#pragma once

#include "contents.h"
#include "operators.h"

namespace drynpu::shapes {

// While one lives, this thread's operators go straight to the CPU's kernels.
class Computing {
 public:
  static inline thread_local bool is_on = false;
  ~Computing() {
    is_on = was_on_;
  }

 private:
  const bool was_on_ = std::exchange(is_on, true);
};

// A hollow tensor's value, expanded to its shape.
at::Tensor stand_in_for(const at::Tensor& tensor, const State& state);
// Makes a large tensor hollow, and fills a small one.
void make_up(const at::Tensor& tensor, double value);
// Gives hollow integers their data, so that a kernel can write among them.
void give_data(const at::Tensor& tensor, const State& state);

// What each element of a hollow result stands for.
double value_of_result(const Operator& op, Values arguments);

bool holds_infinity(Values arguments);
void make_finite(const at::Tensor& tensor, bool keeps_infinity);

} // namespace drynpu::shapes

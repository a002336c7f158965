// The inside of one of the card's kernels. Where we compute such a kernel with other operators, the card never takes
// those steps: no rule applies to them, they make nobody wait, and their scratch memory is not charged.
#pragma once

#include <ATen/core/Tensor.h>

namespace drynpu {

// Also true in the backward of a kernel's steps, which runs after the scope has been left.
bool in_kernel();
bool scratch_is_free();

// Returns a mark for leave_kernel, which charges the results and claims their backward.
int64_t enter_kernel();
void leave_kernel(int64_t mark, at::TensorList results);

class KernelScope {
 public:
  // A wrapper, such as a DTensor, hides the results that would have to be charged, so then everything is.
  explicit KernelScope(const at::Tensor& argument);
  ~KernelScope();
  KernelScope(const KernelScope&) = delete;

  void leave(at::TensorList results);

 private:
  const bool wrapped_;
  std::optional<int64_t> mark_;
};

template <class Steps>
at::Tensor as_one_kernel(const at::Tensor& argument, Steps steps) {
  KernelScope scope(argument);
  at::Tensor result = steps();
  scope.leave(result);
  return result;
}

} // namespace drynpu

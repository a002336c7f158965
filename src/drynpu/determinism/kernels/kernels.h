// Kernels whose bits for a sample depend on nothing else: not the batch, the strides or the threads.
// They take the host's aliases of the arguments. One that returns nothing leaves the call to torch's kernel.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

namespace drynpu {

using Arguments = std::span<const c10::IValue>;
using Results = c10::SmallVector<at::Tensor, 3>;
using Kernel = Results (*)(const c10::OperatorHandle& op, Arguments arguments);

inline bool is_supported(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16;
}

Results product(const c10::OperatorHandle& op, Arguments arguments);
Results product_plus_bias(const c10::OperatorHandle& op, Arguments arguments);
Results convolution(const c10::OperatorHandle& op, Arguments arguments);
Results attention(const c10::OperatorHandle& op, Arguments arguments);
Results reduction(const c10::OperatorHandle& op, Arguments arguments);

// torch's own kernels, on an arrangement of the data in which they treat every sample alike.
Results pointwise(const c10::OperatorHandle& op, Arguments arguments);
Results along_last_dimension(const c10::OperatorHandle& op, Arguments arguments);
Results on_contiguous(const c10::OperatorHandle& op, Arguments arguments);
Results gated_linear_unit(const c10::OperatorHandle& op, Arguments arguments);

} // namespace drynpu

// The card's kernels make contiguous results, where the CPU's follow their inputs' strides.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>

namespace drynpu {

enum class Layout : uint8_t { kTorchs, kContiguous, kFirstContiguous, kNoChannelsLast };
Layout layout_of(const c10::OperatorName& op);

// Whether its dimensions lie in memory in another order than their own.
bool is_permuted(const at::Tensor& tensor);

// Memory that the CPU would have laid out otherwise is marked, so that a view that fails on it can say why.
// The mark is a flag that only CUDA's storages have a use for.
inline bool is_rearranged(const at::Tensor& tensor) {
  return tensor.has_storage() && tensor.storage().unsafeGetStorageImpl()->received_cuda();
}
inline void mark_rearranged(const at::Tensor& tensor) {
  tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl()->set_received_cuda(true) : void();
}

// With `inherits`, the CPU's results would have followed an input that is marked.
void lay_out(at::Tensor& result, bool inherits);
void lay_out(const c10::FunctionSchema& schema, Layout layout, std::span<c10::IValue> results, bool inherits);

// Whether its storage is labelled with one of the card's internal formats, such as NZ. Most runs have none.
inline std::atomic<bool> has_internal_formats{false};
bool is_in_internal_format(const at::Tensor& tensor);

at::Tensor view(const at::Tensor& self, c10::IntArrayRef size);

} // namespace drynpu

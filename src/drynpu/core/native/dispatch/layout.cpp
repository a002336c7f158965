#include "dispatch/layout.h"

#include <ATen/InferSize.h>
#include <ATen/TensorUtils.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include "dispatch/verdicts.h"
#include "profile.h"

namespace drynpu {
namespace {

std::mutex internal_mutex;
// A weak reference keeps each address from being used again.
auto& internal_storages = *new std::unordered_map<c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>>;

void set_internal_format(c10::Storage storage, bool is_internal) {
  const std::lock_guard lock(internal_mutex);
  std::erase_if(internal_storages, [&](const auto& entry) {
    return entry.second.expired() || entry.first == storage.unsafeGetStorageImpl();
  });
  if (is_internal) {
    internal_storages.emplace(storage.unsafeGetStorageImpl(), storage.getWeakStorageImpl());
  }
  has_internal_formats = !internal_storages.empty();
}

} // namespace

bool is_in_internal_format(const at::Tensor& tensor) {
  const std::lock_guard lock(internal_mutex);
  return tensor.has_storage() && internal_storages.contains(tensor.storage().unsafeGetStorageImpl());
}

Layout layout_of(const c10::OperatorName& op) {
  const std::string choice = choice_for(op, "layout");
  using enum Layout;
  return choice.empty() ? kTorchs : choice == "contiguous" ? kContiguous : choice == "first" ? kFirstContiguous : kNoChannelsLast;
}

bool is_permuted(const at::Tensor& tensor) {
  if (tensor.layout() != at::kStrided || tensor.is_contiguous()) {
    return false;
  }
  int64_t outer = std::numeric_limits<int64_t>::max();
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    if (tensor.size(dim) > 1 && tensor.stride(dim) > 0 && std::exchange(outer, tensor.stride(dim)) < tensor.stride(dim)) {
      return true;
    }
  }
  return false;
}

void lay_out(at::Tensor& result, bool inherits) {
  if (!result.defined() || result.layout() != at::kStrided || result.is_nested()) {
    return;
  }
  if (result.key_set().has_any(c10::python_ks)) { // it may have symbolic sizes, or no storage
    result = result.contiguous();
  } else if (!result.is_contiguous() || inherits) {
    mark_rearranged(result = result.contiguous());
  }
}

void lay_out(const c10::FunctionSchema& schema, Layout layout, std::span<c10::IValue> results, bool inherits) {
  const size_t count = layout == Layout::kContiguous ? results.size() : layout == Layout::kFirstContiguous;
  for (size_t position = 0; position < count; ++position) {
    if (results[position].isTensor() && !schema.returns()[position].alias_info()) {
      lay_out(results[position].toTensor(), inherits);
    }
  }
}

at::Tensor view(const at::Tensor& self, c10::IntArrayRef size) {
  if (is_rearranged(self) && is_permuted(self) &&
      !at::detail::computeStride(self.sizes(), self.strides(), at::infer_size_dv(size, self.numel()))) {
    refuse("contiguous-result", "aten::view");
    return at::native::view(self.contiguous(), size);
  }
  return at::native::view(self, size);
}

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  library.def("set_internal_format", set_internal_format);
}

} // namespace drynpu

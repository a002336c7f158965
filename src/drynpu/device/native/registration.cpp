// The device's whole contract with the dispatcher.
#include "registration.h"

#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/view_native.h>
#include <torch/library.h>

#include <unordered_set>

#include "boxed_kernel.h"
#include "primitives.h"

namespace drynpu {
namespace {

using c10::DispatchKey;

// CPU kernels that only touch metadata, or allocate through the tensor's own allocator.
constexpr const char* kDeviceGeneric[] = {
    "unfold", "view_as_real", "view_as_complex", "resize_", "is_set_to", "_efficientzerotensor",
    "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"};
constexpr const char* kSparseDeviceGeneric[] = {
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty.memory_format", "empty_like",
    "sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced", "_coalesced_", "_indices", "_values",
    "indices", "values", "sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_", "copy_",
    "copy_sparse_to_sparse_", "clone", "zero_", "is_pinned", "_pin_memory"};

// Composites that choose a kernel by device, and would find none for ours.
constexpr const char* kRunWholeOnHost[] = {"convolution", "_convolution", "convolution_backward"};

// One dispatch key's kernels. The first kernel given for an operator stands.
class Table {
 public:
  Table(DispatchKey key, DispatchKey host_key)
      : key_(key), host_key_(host_key), library_(*new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__)) {}

  template <class Kernel>
  void add(const char* name, Kernel&& kernel) {
    if (names_.insert(name).second) {
      library_.impl(name, std::forward<Kernel>(kernel));
    }
  }

  void add_boxed(const char* name) {
    add(name, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<BoxedKernel>(host_key_)));
  }

  // A fallback alone would lose to composite kernels, which are slower and round differently.
  void add_boxed_for_the_rest() {
    auto& dispatcher = c10::Dispatcher::singleton();
    constexpr std::string_view prefix = "aten::";
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with(prefix) ? dispatcher.findSchema(name) : std::nullopt;
      if (op && op->hasKernelForDispatchKey(host_key_) && !op->hasKernelForDispatchKey(key_)) {
        add_boxed(c10::toString(name).substr(prefix.size()).c_str());
      }
    }
  }

 private:
  DispatchKey key_;
  DispatchKey host_key_;
  torch::Library& library_; // never destroyed: other threads may still be running operators at exit
  std::unordered_set<std::string> names_;
};

template <DispatchKey host_key>
torch::CppFunction in_place() {
  return torch::CppFunction::makeFromBoxedFunction<&primitives::run_in_place<host_key>>();
}

void register_dense() {
  Table table(DispatchKey::PrivateUse1, DispatchKey::CPU);
  table.add("empty.memory_format", TORCH_FN(primitives::empty));
  table.add("empty_strided", TORCH_FN(primitives::empty_strided));
  table.add("copy_", TORCH_FN(primitives::copy_));
  table.add("set_", TORCH_FN(primitives::set_empty_));
  table.add("_lazy_clone", TORCH_FN(primitives::lazy_clone));
  table.add("record_stream", TORCH_FN(primitives::record_stream));
  table.add("view", TORCH_FN(at::native::view));
  table.add("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  table.add("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  // It takes no generator, so on aliases it would draw from the host's.
  table.add("native_dropout", TORCH_FN(at::native::native_dropout_cpu));
  for (const char* name : kDeviceGeneric) {
    table.add(name, in_place<DispatchKey::CPU>());
  }
  for (const char* name : kRunWholeOnHost) {
    table.add_boxed(name);
  }
  table.add_boxed_for_the_rest();

  auto* others = new torch::Library(torch::Library::IMPL, "_", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFromBoxedFunction<&boxed_fallback>());

  // With the CPU's choice, attention takes the CPU's flash kernel wherever the CPU would.
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&at::native::_fused_sdp_choice_cpp);
}

void register_sparse() {
  Table table(DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU);
  for (const char* name : kSparseDeviceGeneric) {
    table.add(name, in_place<DispatchKey::SparseCPU>());
  }
  table.add_boxed_for_the_rest();
}

} // namespace

void register_operators() {
  register_dense();
  register_sparse();
}

} // namespace drynpu

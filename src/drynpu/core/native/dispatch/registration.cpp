// The device's whole contract with the dispatcher.
#include "dispatch/registration.h"

#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/addcdiv_ops.h>
#include <ATen/ops/addcmul_ops.h>
#include <ATen/ops/addmm_ops.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/bmm_ops.h>
#include <ATen/ops/cat_ops.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/div_ops.h>
#include <ATen/ops/empty_ops.h>
#include <ATen/ops/empty_strided_ops.h>
#include <ATen/ops/fill_ops.h>
#include <ATen/ops/lerp_ops.h>
#include <ATen/ops/mean_ops.h>
#include <ATen/ops/mm_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/native_dropout_native.h>
#include <ATen/ops/native_dropout_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/pow_ops.h>
#include <ATen/ops/resize_ops.h>
#include <ATen/ops/rsqrt_ops.h>
#include <ATen/ops/silu_ops.h>
#include <ATen/ops/sqrt_ops.h>
#include <ATen/ops/sub_ops.h>
#include <ATen/ops/sum_ops.h>
#include <ATen/ops/view_ops.h>
#include <torch/csrc/autograd/autograd_not_implemented_fallback.h>
#include <torch/library.h>

#include <unordered_set>

#include "dispatch/boxed_kernel.h"
#include "dispatch/primitives.h"
#include "dispatch/unboxed_kernel.h"

namespace drynpu {
namespace {

using c10::DispatchKey;

constexpr std::string_view kPrefix = "aten::";

// CPU kernels that only touch metadata, or allocate through the tensor's own allocator.
constexpr const char* kDeviceGeneric[] = {
    "unfold", "view_as_real", "view_as_complex", "is_set_to", "_efficientzerotensor",
    "set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"};
constexpr const char* kSparseDeviceGeneric[] = {
    "_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors", "empty.memory_format", "empty_like",
    "sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced", "_coalesced_", "_indices", "_values",
    "indices", "values", "sparse_resize_", "sparse_resize_and_clear_", "resize_as_sparse_", "copy_",
    "copy_sparse_to_sparse_", "clone", "zero_", "is_pinned", "_pin_memory"};

// Composites that choose a kernel by device and would find none for ours, and those that are one kernel on the card.
// Not `convolution`: torch.jit.trace records the `_convolution` inside it, which has to see the card's tensors.
constexpr const char* kRunWholeOnHost[] = {
    "_convolution", "convolution_backward", "_nnpack_spatial_convolution", "binary_cross_entropy_with_logits", "repeat",
    "conj_physical_", "mode.values", "kaiser_window", "kaiser_window.periodic", "kaiser_window.beta"};

std::string short_name(const c10::OperatorName& name) {
  return c10::toString(name).substr(kPrefix.size());
}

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

  template <class Op, auto kernel>
  void add_checked() {
    add(short_name({Op::name, Op::overload_name}).c_str(), TORCH_FN((Checked<Op, kernel>::run)));
  }

  template <class... Ops>
  void add_unboxed() {
    (add(short_name({Ops::name, Ops::overload_name}).c_str(), TORCH_FN(UnboxedKernel<Ops>::run)), ...);
  }

  // A fallback alone would lose to composite kernels, which are slower and round differently.
  void add_boxed_for_the_rest() {
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      const auto op = name.name.starts_with(kPrefix) ? dispatcher.findSchema(name) : std::nullopt;
      if (op && op->hasKernelForDispatchKey(host_key_) && !op->hasKernelForDispatchKey(key_)) {
        add_boxed(short_name(name).c_str());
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
  namespace ops = at::_ops;
  table.add_checked<ops::empty_memory_format, primitives::empty>();
  table.add_checked<ops::empty_strided, primitives::empty_strided>();
  table.add_checked<ops::copy_, primitives::copy_>();
  table.add_checked<ops::resize_, primitives::resize_>();
  table.add("set_", TORCH_FN(primitives::set_empty_));
  table.add("_lazy_clone", TORCH_FN(primitives::lazy_clone));
  table.add("_nested_tensor_from_mask_left_aligned", TORCH_FN(primitives::mask_suits_nesting));
  table.add("record_stream", TORCH_FN(primitives::record_stream));
  table.add_checked<ops::view, view>();
  table.add("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  table.add("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  // It takes no generator, so on aliases it would draw from the host's.
  table.add_checked<ops::native_dropout, at::native::native_dropout_cpu>();
  for (const char* name : kDeviceGeneric) {
    table.add(name, in_place<DispatchKey::CPU>());
  }
  for (const char* name : kRunWholeOnHost) {
    table.add_boxed(name);
  }
  table.add_unboxed<
      ops::add_Tensor, ops::add__Tensor, ops::sub_Tensor, ops::mul_Tensor, ops::mul__Tensor, ops::div_Tensor,
      ops::div__Tensor, ops::neg, ops::sqrt, ops::rsqrt, ops::pow_Tensor_Scalar, ops::silu, ops::mean_dim,
      ops::sum_dim_IntList, ops::cat, ops::mm, ops::addmm, ops::bmm, ops::fill__Scalar, ops::addcmul_,
      ops::addcdiv_, ops::lerp__Scalar, ops::_local_scalar_dense>();
  table.add_boxed_for_the_rest();

  auto* others = new torch::Library(torch::Library::IMPL, "_", DispatchKey::PrivateUse1, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFromBoxedFunction<&boxed_fallback>());
}

void register_sparse() {
  Table table(DispatchKey::SparsePrivateUse1, DispatchKey::SparseCPU);
  for (const char* name : kSparseDeviceGeneric) {
    table.add(name, in_place<DispatchKey::SparseCPU>());
  }
  table.add_boxed_for_the_rest();
}

// torch 2.7 lacks this for our device, so that an operator with no derivative, as c10d's are, cannot be called at all.
void ensure_autograd_fallback() {
  constexpr auto key = c10::DispatchKey::AutogradPrivateUse1;
  if (!c10::Dispatcher::singleton().hasBackendFallbackForDispatchKey(key)) {
    auto* library = new torch::Library(torch::Library::IMPL, "_", key, __FILE__, __LINE__);
    library->fallback(torch::autograd::basicAutogradNotImplementedFallback());
  }
}

} // namespace

void register_operators() {
  ensure_autograd_fallback();
  register_dense();
  register_sparse();
  register_composites();
  for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    Table(key, DispatchKey::CPU).add("_has_compatible_shallow_copy_type", TORCH_FN(primitives::can_swap_data));
  }
}

} // namespace drynpu

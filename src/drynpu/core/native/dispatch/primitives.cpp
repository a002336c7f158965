#include "dispatch/primitives.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/copy_ops.h>
#include <ATen/ops/resize_native.h>
#include <c10/core/DeviceGuard.h>

#include "dispatch/host_call.h"
#include "dispatch/layout.h"
#include "dispatch/prefilter.h"
#include "streams/waits.h"
#include "torch_compat.h"

namespace drynpu::primitives {
namespace {

constexpr c10::DispatchKeySet kCardKeys(c10::DispatchKey::PrivateUse1);

// c10::DeviceGuard without its virtual calls: every allocation passes here.
class OnCard {
 public:
  OnCard(std::optional<at::Device> device, std::optional<bool> pin_memory) {
    TORCH_CHECK(!pin_memory.value_or(false), "Only dense CPU tensors can be pinned");
    set_current_card(device ? device->index() : -1);
  }
  ~OnCard() {
    set_current_card(previous_);
  }

 private:
  const c10::DeviceIndex previous_ = current_card();
};

bool fills() {
  return fill_was_asked_for && at::globalContext().deterministicAlgorithms() &&
      at::globalContext().deterministicFillUninitializedMemory();
}

// With the value that the CPU's `empty` then holds.
at::Tensor filled(at::Tensor tensor) {
  if (fills()) {
    const at::Tensor host = host_alias(tensor);
    host.as_strided({static_cast<int64_t>(host.storage().nbytes() / host.itemsize())}, {1}).copy_(host.new_empty({}));
  }
  return tensor;
}

} // namespace

at::Tensor empty(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool> pin_memory, std::optional<at::MemoryFormat> memory_format) {
  const OnCard on_card(device, pin_memory);
  return filled(at::detail::empty_generic(size, card_allocator(), kCardKeys, c10::dtype_or_default(dtype), memory_format));
}

at::Tensor empty_strided(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
    std::optional<at::Device> device, std::optional<bool> pin_memory) {
  const OnCard on_card(device, pin_memory);
  return filled(at::detail::empty_strided_generic(size, stride, card_allocator(), kCardKeys, c10::dtype_or_default(dtype)));
}

const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat> memory_format) {
  const OnCard on_card(self.device(), false);
  if (!fills()) { // torch's fills what it has to add
    at::native::resize_impl_cpu_(self.unsafeGetTensorImpl(), size, std::nullopt);
  }
  return at::native::resize_(self, size, memory_format);
}

at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  if (wait_watchers) {
    watch_copy(self, source, non_blocking);
  }
  HostCall call("aten::copy_");
  const at::Tensor& target = call.lend(self, {.name = "self", .written = true, .placement = Placement::kAnywhere});
  const at::Tensor& lent = call.lend(source, {.name = "src", .placement = Placement::kAnywhere});
  at::_ops::copy_::redispatch(c10::DispatchKeySet(c10::DispatchKey::CPU), const_cast<at::Tensor&>(target), lent, false);
  if (self.is_privateuseone() && is_rearranged(source) && self.strides() == source.strides()) { // a clone, or a conversion
    mark_rearranged(self);
  }
  return self;
}

at::Tensor& set_empty_(at::Tensor& self) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), 0, allocate_on(self.device().index(), 0), card_allocator(), true);
  return self.set_(std::move(storage), 0, {0}, {});
}

// Copy-on-write needs data that is its own deleter's context, and the card's also carries a ledger entry.
at::Tensor lazy_clone(const at::Tensor& self) {
  return self.clone();
}

// Whether `self.data = other` is allowed. Module.to relies on it to keep parameters' identity, and so ties.
bool can_swap_data(const at::Tensor& self, const at::Tensor& other) {
  const auto is_dense = [](const at::Tensor& tensor) {
    return tensor.key_set().has(c10::DispatchKey::CPU) || tensor.key_set().has(c10::DispatchKey::PrivateUse1);
  };
  return (is_dense(self) && is_dense(other)) ||
      self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(other.key_set());
}

// The device has no nested tensors. This answer keeps nn.TransformerEncoder on its dense path.
bool mask_suits_nesting(const at::Tensor&, const at::Tensor&) {
  return false;
}

// No stream is ever behind, so there is nothing to wait for.
void record_stream(at::Tensor&, at::Stream) {}

template <c10::DispatchKey host_key>
void run_in_place(const c10::OperatorHandle& op, c10::Stack* stack) {
  const std::span<const c10::IValue> arguments(stack->end() - op.schema().arguments().size(), stack->end());
  Prefilter::of(op.operator_name()).check(arguments);
  c10::OptionalDeviceGuard guard;
  for (const c10::IValue& value : arguments) {
    const bool is_tensor = value.isTensor() && value.toTensor().defined();
    const c10::Device device = is_tensor ? value.toTensor().device() : value.isDevice() ? value.toDevice() : c10::kCPU;
    if (device.type() == kNpu) {
      guard.reset_device(device);
      break;
    }
  }
  op.redispatchBoxed(c10::DispatchKeySet(host_key), stack);
}

template void run_in_place<c10::DispatchKey::CPU>(const c10::OperatorHandle&, c10::Stack*);
template void run_in_place<c10::DispatchKey::SparseCPU>(const c10::OperatorHandle&, c10::Stack*);

} // namespace drynpu::primitives

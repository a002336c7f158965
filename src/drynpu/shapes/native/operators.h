// What the executor knows of an operator, and the ways out of it to torch's own kernels and to Python.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include <span>

namespace drynpu::shapes {

// Python's tables are kernels under keys that no tensor has, so that torch converts their arguments.
constexpr auto kShapeKey = c10::DispatchKey::PrivateUse2, kAssumptionKey = c10::DispatchKey::PrivateUse3;
constexpr c10::DispatchKeySet kCpu(c10::DispatchKey::CPU);

using Values = std::span<c10::IValue>;

struct Operator {
  c10::OperatorHandle handle;
  c10::KernelFunction on_cpu;
  bool is_pointwise = false;
  bool overwrites = false; // its first argument, without reading it
  bool keeps_truth = false; // as `any` does
  bool is_product = false; // whose meta kernel does not compare dtypes
  bool draws_a_mask = false;

  const c10::FunctionSchema& schema() const {
    return handle.schema();
  }
  Values arguments(c10::Stack& stack) const {
    return {stack.end() - schema().arguments().size(), stack.end()};
  }
  Values results(c10::Stack& stack) const {
    return {stack.end() - schema().returns().size(), stack.end()};
  }
  bool writes(size_t position) const {
    const c10::AliasInfo* alias = schema().arguments()[position].alias_info();
    return alias && alias->isWrite();
  }
  bool reads(size_t position) const {
    return !(position == 0 && overwrites) && !schema().arguments()[position].is_out();
  }
};

template <class Visit>
void for_each_tensor(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor() && value.toTensor().defined()) {
    visit(value.toTensor());
  } else if (value.isList() && !value.isIntList()) {
    for (const c10::IValue& item : value.toListRef()) {
      for_each_tensor(item, visit);
    }
  }
}

template <class Change>
c10::IValue with_tensors(const c10::IValue& value, const Change& change) {
  if (value.isTensor() && value.toTensor().defined()) {
    return change(value.toTensor());
  }
  if (!value.isList() || value.isIntList()) {
    return value;
  }
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) {
    changed.push_back(with_tensors(item, change));
  }
  return changed;
}

// The program's modes, autograd and autocast are not meant for our own steps.
class Unobserved {
 public:
  Unobserved() {
    c10::impl::TorchDispatchModeTLS::set_state({});
    at::impl::PythonTorchFunctionTLS::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
  }
  ~Unobserved() {
    c10::impl::TorchDispatchModeTLS::set_state(modes_);
    at::impl::PythonTorchFunctionTLS::set_disabled_state(functions_);
  }

 private:
  const c10::impl::TorchDispatchModeTLS modes_ = c10::impl::TorchDispatchModeTLS::get_state();
  const at::impl::TorchFunctionDisabledState functions_ = at::impl::PythonTorchFunctionTLS::get_disabled_state();
  const c10::AutoGradMode no_grad_{false};
  const c10::impl::ForceDispatchKeyGuard keys_{
      c10::default_included_set, c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView};
};

} // namespace drynpu::shapes

#include "gates.h"

#include <torch/library.h>

#include "kernel_scope.h"

namespace drynpu {
namespace {

void pass_gate(const c10::OperatorHandle& op, c10::Stack* stack) {
  const c10::IValue& first = (*stack)[stack->size() - op.schema().arguments().size()];
  KernelScope scope(first.isTensor() ? first.toTensor() : at::Tensor());
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), stack); // which holds the composite
  std::vector<at::Tensor> results;
  for (const c10::IValue& value : torch::jit::last(*stack, op.schema().returns().size())) {
    if (value.isTensor()) {
      results.push_back(value.toTensor());
    } else if (value.isTensorList()) {
      std::ranges::copy(value.toTensorVector(), std::back_inserter(results));
    }
  }
  scope.leave(results);
}

} // namespace

void run_whole(const std::string& overload) {
  using c10::DispatchKey;
  const auto op = c10::Dispatcher::singleton().findSchema(torch::jit::parseName("aten::" + overload));
  for (const DispatchKey key : {DispatchKey::PrivateUse1, DispatchKey::AutogradPrivateUse1}) {
    if (op && (key == DispatchKey::PrivateUse1 || op->hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd))) {
      auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
      library->impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunction<&pass_gate>());
    }
  }
}

} // namespace drynpu

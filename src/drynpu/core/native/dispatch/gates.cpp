#include "dispatch/gates.h"

#include <ATen/ops/_to_copy_ops.h>
#include <ATen/ops/clone_ops.h>
#include <ATen/ops/contiguous_ops.h>
#include <ATen/ops/empty_like_ops.h>
#include <ATen/ops/matmul_ops.h>
#include <torch/library.h>

#include "dispatch/kernel_scope.h"
#include "dispatch/layout.h"
#include "dispatch/prefilter.h"
#include "profile.h"

namespace drynpu {
namespace {

// The CPU's entry in the dispatch table holds the composite.
constexpr c10::DispatchKeySet kComposite(c10::DispatchKey::CPU);

// The steps of a call that was refused are not refused a second time.
class Gate final : public c10::OperatorKernel {
 public:
  explicit Gate(const c10::OperatorName& name)
      : prefilter_(Prefilter::of(name)), is_whole_(choice_for(name, "whole") != ""), layout_(layout_of(name)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    const std::span<const c10::IValue> arguments(stack->end() - op.schema().arguments().size(), stack->end());
    const auto steps = [&] {
      op.redispatchBoxed(kComposite, stack);
      lay_out(op.schema(), layout_, {stack->end() - op.schema().returns().size(), stack->end()}, false);
    };
    if (!prefilter_.check(arguments).was_refused && !is_whole_) {
      return steps();
    }
    KernelScope scope(arguments[0].isTensor() ? arguments[0].toTensor() : at::Tensor());
    steps();
    std::vector<at::Tensor> results;
    for (const c10::IValue& value : torch::jit::last(*stack, op.schema().returns().size())) {
      value.visit([&](const c10::IValue& item) { return item.isTensor() && (results.push_back(item.toTensor()), true); });
    }
    scope.leave(results);
  }

 private:
  const Prefilter& prefilter_;
  const bool is_whole_;
  const Layout layout_;
};

template <class Value>
const Value& without_channels_last(const Value& value) {
  return value;
}
std::optional<at::MemoryFormat> without_channels_last(std::optional<at::MemoryFormat> format) {
  return format && format != at::MemoryFormat::Preserve ? at::MemoryFormat::Contiguous : format;
}

// The same without the boxing, for the composites that models call most.
template <class Op, class Signature = typename Op::schema>
struct UnboxedGate;

template <class Op, class... Rest>
struct UnboxedGate<Op, at::Tensor(const at::Tensor&, Rest...)> {
  static at::Tensor run(const at::Tensor& self, Rest... rest) {
    static const bool is_whole = choice_for({Op::name, Op::overload_name}, "whole") != "";
    static const bool ignores_format = layout_of({Op::name, Op::overload_name}) == Layout::kNoChannelsLast;
    const bool is_a_step = ignores_format && in_kernel(); // of a `contiguous` that was refused, and goes ahead
    const auto steps = [&] {
      return ignores_format && !is_a_step ? Op::redispatch(kComposite, self, without_channels_last(rest)...)
                                          : Op::redispatch(kComposite, self, rest...);
    };
    return Prefilter::of<Op>().check_unboxed(self, rest...).was_refused || is_whole ? as_one_kernel(self, steps) : steps();
  }
};

template <class... Ops>
torch::CppFunction gate_for(const c10::OperatorName& name) {
  auto gate = torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Gate>(name));
  ((name == c10::OperatorName(Ops::name, Ops::overload_name) && (gate = torch::CppFunction(TORCH_FN(UnboxedGate<Ops>::run)), true)), ...);
  return gate;
}

} // namespace

bool add_gate(const std::string& overload) {
  using enum c10::DispatchKey;
  namespace ops = at::_ops;
  const c10::OperatorName name = torch::jit::parseName(overload);
  const c10::OperatorHandle op = *c10::Dispatcher::singleton().findSchema(name);
  if (op.hasKernelForDispatchKey(PrivateUse1) || !op.hasComputedKernelForDispatchKey(CPU)) {
    return false;
  }
  for (const c10::DispatchKey key : {PrivateUse1, AutogradPrivateUse1}) {
    if (key == PrivateUse1 || op.hasKernelForDispatchKey(CompositeImplicitAutograd)) {
      auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
      library->impl(overload.c_str(), gate_for<ops::_to_copy, ops::clone, ops::contiguous, ops::empty_like, ops::matmul>(name));
    }
  }
  return true;
}

} // namespace drynpu

#include "boxed_kernel.h"

#include <span>

#include "generator.h"
#include "waits.h"

namespace drynpu {
namespace {

std::atomic<LevelFunction> level_function{nullptr};
FindSubstitute find_substitute = nullptr;

bool holds(const c10::TypePtr& type, c10::TypeKind kind) {
  const auto optional = type->cast<c10::OptionalType>();
  return (optional ? optional->getElementType() : type)->kind() == kind;
}

bool holds_tensor_list(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  const auto list = (optional ? optional->getElementType() : type)->cast<c10::ListType>();
  return list && holds(list->getElementType(), c10::TypeKind::TensorType);
}

// The arguments that GPU kernels take from another device.
Placement placement_of(std::string_view op, const c10::Argument& argument) {
  const std::string& name = argument.name();
  if (!op.starts_with("aten::")) {
    return Placement::kCardOrHost; // only the operator's author knows
  }
  if (op == "aten::bernoulli_" && name == "p") {
    return Placement::kAnywhere;
  }
  if ((name == "indices" && holds_tensor_list(argument.type())) || name == "lr" ||
      (op.starts_with("aten::_ctc_loss") && (name == "targets" || name.ends_with("_lengths")))) {
    return Placement::kCardOrHost;
  }
  if ((name == "value" && op.find("fill") != op.npos) || (name == "values" && op == "aten::_index_put_impl_")) {
    return Placement::kCardOrAnyScalar;
  }
  return Placement::kCardOrHostScalar;
}

c10::IValue lend_list(HostCall& call, const c10::IValue& value, const Parameter& parameter) {
  c10::impl::GenericList lent(value.toList().elementType());
  lent.reserve(value.toListRef().size());
  for (const c10::IValue& item : value.toListRef()) {
    lent.push_back(item.isTensor() ? c10::IValue(call.lend(item.toTensor(), parameter)) : item);
  }
  return lent;
}

void take_result(HostCall& call, c10::IValue& value) {
  if (value.isTensor()) {
    value = call.take(std::move(value).toTensor());
  } else if (value.isList()) {
    const c10::impl::GenericList list = value.toList();
    for (size_t index = 0; index < list.size(); ++index) {
      c10::IValue item = list.extract(index);
      take_result(call, item);
      list.set(index, std::move(item));
    }
  }
}

void compute(const Plan& plan, c10::DispatchKeySet host_key, uint64_t dtypes, c10::Stack& stack) {
  const bool dense = host_key.has(c10::DispatchKey::Dense);
  if (dense && needs_conversion(plan.leniency, dtypes)) {
    return run_converted(plan.op, plan.leniency, stack);
  }
  if (dense && plan.leniency == Leniency::kHalfToFloat && run_half_to_float(plan.op, stack)) {
    return;
  }
  if (const auto [substitute, level] = plan.substitute(); dense && substitute && (*substitute)(stack, level)) {
    return;
  }
  const std::span<c10::IValue> arguments(stack.end() - plan.argument_count, stack.end());
  const auto half = dense ? dtype_to_widen(plan.matrix_work, arguments) : std::nullopt;
  if (half && plan.op.schema().is_mutable()) {
    run_converted(plan.op, Leniency::kFloat32Inside, stack);
  } else if (half) {
    widen(*half, arguments);
    plan.op.redispatchBoxed(host_key, &stack);
    narrow_results(plan.matrix_work, *half, {stack.end() - plan.result_count, stack.end()});
  } else if (dense && has_half_precision(dtypes) && !plan.screen.always_applies() && plan.is_torchs_own()) {
    run_or_retry_in_float32(plan.op, stack); // not for a host fallback, which fails on the card as it does here
  } else {
    plan.op.redispatchBoxed(host_key, &stack);
  }
}

void run(const Plan& plan, c10::DispatchKeySet host_key, c10::Stack& stack) {
  c10::SmallVector<c10::IValue, 8> originals; // keeps the lenders alive for as long as `call`
  HostCall call(plan.name);
  const std::span<c10::IValue> values(stack.end() - plan.argument_count, stack.end());
  if (wait_watchers) {
    watch_call(plan.op, values, plan.screen.always_applies());
  }
  c10::IValue* generator = nullptr;
  for (const auto& [position, kind, parameter] : plan.arguments) {
    c10::IValue& value = values[position];
    if (kind == Plan::Kind::kGenerator) {
      generator = &value;
    } else if (value.isNone()) {
      continue;
    } else if (kind == Plan::Kind::kDevice) {
      if (value.toDevice().type() == kNpu) {
        call.use_card(value.toDevice().index(), parameter.name);
        value = c10::Device(c10::kCPU);
      }
    } else {
      const c10::IValue& original = originals.emplace_back(std::move(value));
      value = kind == Plan::Kind::kTensor ? c10::IValue(call.lend(original.toTensor(), parameter))
                                          : lend_list(call, original, parameter);
    }
  }
  call.check_devices();
  if (host_key.has(c10::DispatchKey::Sparse)) {
    meet("sparse-kernel", plan.name);
  } else {
    plan.screen.check(call.traits());
  }
  if (generator) {
    *generator = draw_host_generator(generator->isNone() ? default_generator(call.card()) : generator->toGenerator());
  }
  compute(plan, host_key, call.traits().dtypes, stack);
  call.write_back();
  for (c10::IValue& result : std::span(stack.end() - plan.result_count, stack.end())) {
    take_result(call, result);
  }
}

} // namespace

void use_substitutes(LevelFunction level, FindSubstitute find) {
  find_substitute = find;
  level_function = level;
}

std::pair<const Substitute*, int> Plan::substitute() const {
  const LevelFunction level_now = level_function.load(std::memory_order_acquire);
  const int level = level_now ? level_now() : 0;
  if (level == 0) {
    return {nullptr, 0};
  }
  std::call_once(substitute_found_, [&] { find_substitute(op, substitute_); });
  return {substitute_ ? &substitute_ : nullptr, level};
}

Plan::Plan(const c10::OperatorHandle& op)
    : op(op),
      name(op.schema().name().c_str()),
      argument_count(op.schema().arguments().size()),
      result_count(op.schema().returns().size()),
      matrix_work(matrix_work_of(op.schema())),
      screen(op.schema().name()),
      leniency(leniency_of(screen.family())) {
  const c10::FunctionSchema& schema = op.schema();
  for (size_t position = 0; position < argument_count; ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    const c10::TypePtr& type = argument.type();
    const Parameter parameter{
        .name = argument.name().c_str(),
        .written = argument.alias_info() && argument.alias_info()->isWrite(),
        .placement = placement_of(schema.name(), argument),
        .in_list = holds_tensor_list(type)};
    if (parameter.in_list) {
      arguments.push_back({position, Kind::kTensorList, parameter});
    } else if (holds(type, c10::TypeKind::TensorType)) {
      arguments.push_back({position, Kind::kTensor, parameter});
    } else if (holds(type, c10::TypeKind::GeneratorType)) {
      arguments.push_back({position, Kind::kGenerator, parameter});
    } else if (holds(type, c10::TypeKind::DeviceObjType)) {
      arguments.push_back({position, Kind::kDevice, parameter});
    }
  }
}

void BoxedKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
  std::call_once(planned_, [&] { plan_.emplace(op); });
  run(*plan_, host_key_, *stack);
}

void boxed_fallback(const c10::OperatorHandle& op, c10::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasKernelForDispatchKey(c10::DispatchKey::CPU), "Could not run '", op.operator_name(),
      "' on the NPU: drynpu computes with CPU kernels, and this operator has none.");
  run(Plan(op), c10::DispatchKeySet(c10::DispatchKey::CPU), *stack);
}

} // namespace drynpu

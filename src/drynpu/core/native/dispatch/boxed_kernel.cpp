#include "dispatch/boxed_kernel.h"

#include <span>

#include "dispatch/call_count.h"
#include "profile.h"
#include "streams/generator.h"
#include "streams/waits.h"

namespace drynpu {
namespace {

std::atomic<LevelFunction> level_function{nullptr};
FindSubstitute find_substitute = nullptr;

bool holds_tensor_list(const c10::TypePtr& type) {
  const auto optional = type->cast<c10::OptionalType>();
  const auto list = (optional ? optional->getElementType() : type)->cast<c10::ListType>();
  return list && kind_of(list->getElementType()) == c10::TypeKind::TensorType;
}

Placement placement_of(const c10::OperatorName& op, const std::string& argument) {
  using enum Placement;
  const std::map<std::string, Placement> named{
      {"", kCardOrHostScalar}, {"host", kCardOrHost}, {"any-scalar", kCardOrAnyScalar}, {"anywhere", kAnywhere}};
  // Of a library's operator, only its author knows.
  return op.name.starts_with("aten::") ? named.at(choice_for(op, "placement " + argument)) : kCardOrHost;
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

void compute(const OperatorInfo& info, c10::DispatchKeySet host_key, uint64_t dtypes, c10::Stack& stack) {
  const bool dense = host_key.has(c10::DispatchKey::Dense);
  const auto substitutes = [&](c10::Stack& arguments) {
    const auto [substitute, level] = info.substitute();
    return substitute && (*substitute)(arguments, level);
  };
  const auto kernel = [&](c10::Stack& arguments) {
    if (!substitutes(arguments)) {
      info.op.redispatchBoxed(host_key, &arguments);
    }
  };
  if (dense && needs_conversion(info.conversion, dtypes)) {
    return run_converted(info.op, info.conversion, kernel, stack);
  }
  if (dense && info.conversion == Conversion::kHalfToFloat && run_half_to_float(info.op, kernel, stack)) {
    return;
  }
  const std::span<c10::IValue> arguments(stack.end() - info.argument_count, stack.end());
  const auto half = dense ? dtype_to_widen(info.matrix_work, arguments) : std::nullopt;
  if (half && substitutes(stack)) {
    return;
  }
  if (half && info.op.schema().is_mutable()) {
    run_converted(info.op, Conversion::kFloat32Inside, kernel, stack);
  } else if (half) {
    widen(*half, arguments);
    info.op.redispatchBoxed(host_key, &stack);
    narrow_results(info.matrix_work, *half, {stack.end() - info.result_count, stack.end()});
  } else if (dense && has_half_precision(dtypes) && !info.runs_on_host) {
    run_or_retry_in_float32(info.op, kernel, stack); // not for a host fallback, which fails on the card as it does here
  } else {
    kernel(stack);
  }
}

void run(const OperatorInfo& info, c10::DispatchKeySet host_key, c10::Stack& stack) {
  const std::span<c10::IValue> values(stack.end() - info.argument_count, stack.end());
  info.prefilter.check(values);
  if (wait_watchers) {
    watch_call(info.op, values, info.runs_on_host);
  }
  c10::SmallVector<c10::IValue, 8> originals; // keeps the lenders alive for as long as `call`
  HostCall call(info.name);
  c10::IValue* generator = nullptr;
  for (const auto& [position, kind, parameter] : info.arguments) {
    c10::IValue& value = values[position];
    if (kind == OperatorInfo::Kind::kGenerator) {
      generator = &value;
    } else if (value.isNone()) {
      continue;
    } else if (kind == OperatorInfo::Kind::kDevice) {
      if (value.toDevice().type() == kNpu) {
        call.use_card(value.toDevice().index(), parameter.name);
        value = c10::Device(c10::kCPU);
      }
    } else {
      const c10::IValue& original = originals.emplace_back(std::move(value));
      value = kind == OperatorInfo::Kind::kTensor ? c10::IValue(call.lend(original.toTensor(), parameter))
                                          : lend_list(call, original, parameter);
    }
  }
  call.check_devices();
  if (generator && info.runs_on_host) { // the card hands the argument to the host's kernel as it is
    if (!generator->isNone() && generator->toGenerator().device().type() == kNpu) {
      refuse("host-fallback-generator", info.name);
      *generator = draw_host_generator(generator->toGenerator());
    }
  } else if (generator) {
    *generator = draw_host_generator(generator->isNone() ? default_generator(call.card()) : generator->toGenerator());
  }
  compute(info, host_key, call.dtypes(), stack);
  if (info.computes) {
    count_operator();
  }
  const std::span<c10::IValue> results(stack.end() - info.result_count, stack.end());
  if (info.layout != Layout::kTorchs) {
    lay_out(info.op.schema(), info.layout, results, info.follows_inputs && call.has_rearranged());
    call.make_resized_contiguous();
  }
  call.write_back();
  for (c10::IValue& result : results) {
    take_result(call, result);
  }
}

} // namespace

void use_substitutes(LevelFunction level, FindSubstitute find) {
  find_substitute = find;
  level_function = level;
}

int deterministic_level() {
  const LevelFunction level_now = level_function.load(std::memory_order_acquire);
  return level_now ? level_now() : 0;
}

std::pair<const Substitute*, int> OperatorInfo::substitute() const {
  const int level = deterministic_level();
  if (level == 0) {
    return {nullptr, 0};
  }
  std::call_once(substitute_found_, [&] { find_substitute(op, substitute_); });
  return {substitute_ ? &substitute_ : nullptr, level};
}

OperatorInfo::OperatorInfo(const c10::OperatorHandle& op)
    : op(op),
      name(op.schema().name().c_str()),
      argument_count(op.schema().arguments().size()),
      result_count(op.schema().returns().size()),
      matrix_work(matrix_work_of(op.schema())),
      prefilter(Prefilter::of(op.operator_name())),
      runs_on_host(!op.schema().name().starts_with("aten::") || choice_for(op.operator_name(), "host-fallback") != ""),
      conversion(conversion_named(choice_for(op.operator_name(), "convert"))),
      layout(layout_of(op.operator_name())),
      follows_inputs(op.hasTag(at::Tag::pointwise) || matrix_work == MatrixWork::kAttention),
      computes(op.schema().name() != "aten::_local_scalar_dense") {
  const c10::FunctionSchema& schema = op.schema();
  for (size_t position = 0; position < argument_count; ++position) {
    const c10::Argument& argument = schema.arguments()[position];
    const c10::TypePtr& type = argument.type();
    const Parameter parameter{
        .name = argument.name().c_str(),
        .written = argument.alias_info() && argument.alias_info()->isWrite(),
        .placement = placement_of(op.operator_name(), argument.name()),
        .in_list = holds_tensor_list(type)};
    if (parameter.in_list) {
      arguments.push_back({position, Kind::kTensorList, parameter});
    } else if (kind_of(type) == c10::TypeKind::TensorType) {
      arguments.push_back({position, Kind::kTensor, parameter});
    } else if (kind_of(type) == c10::TypeKind::GeneratorType) {
      arguments.push_back({position, Kind::kGenerator, parameter});
    } else if (kind_of(type) == c10::TypeKind::DeviceObjType) {
      arguments.push_back({position, Kind::kDevice, parameter});
    }
  }
}

void BoxedKernel::operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
  std::call_once(described_, [&] { info_.emplace(op); });
  run(*info_, host_key_, *stack);
}

void boxed_fallback(const c10::OperatorHandle& op, c10::Stack* stack) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      op.hasKernelForDispatchKey(c10::DispatchKey::CPU), "Could not run '", op.operator_name(),
      "' on the NPU: drynpu computes with CPU kernels, and this operator has none.");
  run(OperatorInfo(op), c10::DispatchKeySet(c10::DispatchKey::CPU), *stack);
}

} // namespace drynpu

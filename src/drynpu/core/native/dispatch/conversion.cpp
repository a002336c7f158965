#include "dispatch/conversion.h"

#include <span>

namespace drynpu {
namespace {

constexpr uint64_t bit_of(at::ScalarType dtype) {
  return uint64_t{1} << static_cast<int>(dtype);
}

constexpr uint64_t kIntegers = bit_of(at::kByte) | bit_of(at::kChar) | bit_of(at::kShort) | bit_of(at::kInt) | bit_of(at::kLong);

bool contains(uint64_t dtypes, at::ScalarType dtype) {
  return dtypes & bit_of(dtype);
}

// The dtype that the CPU's kernel takes in place of this one.
at::ScalarType accepted_for(Conversion conversion, at::ScalarType dtype) {
  switch (conversion) {
    case Conversion::kInt32Target:
      return dtype == at::kInt ? at::kLong : dtype;
    case Conversion::kIntegersAsFloats:
      return dtype == at::kInt ? at::kFloat : dtype;
    case Conversion::kIntegerValues:
      return at::isIntegralType(dtype, /*includeBool=*/false) ? at::kDouble : dtype;
    case Conversion::kBoolAsBytes:
      return dtype == at::kBool ? at::kByte : dtype;
    default:
      return dtype == at::kHalf || dtype == at::kBFloat16 ? at::kFloat : dtype;
  }
}

} // namespace

Conversion conversion_named(const std::string& name) {
  using enum Conversion;
  return std::map<std::string, Conversion>{
      {"", kNone}, {"float32-inside", kFloat32Inside}, {"mixed-floats", kMixedFloats}, {"int32-target", kInt32Target},
      {"integers-as-floats", kIntegersAsFloats}, {"half-to-float", kHalfToFloat}, {"integer-values", kIntegerValues},
      {"bool-as-bytes", kBoolAsBytes}}.at(name);
}

bool has_half_precision(uint64_t dtypes) {
  return contains(dtypes, at::kHalf) || contains(dtypes, at::kBFloat16);
}

bool needs_conversion(Conversion conversion, uint64_t dtypes) {
  switch (conversion) {
    case Conversion::kNone:
    case Conversion::kHalfToFloat:
      return false;
    case Conversion::kFloat32Inside:
      return has_half_precision(dtypes) && !contains(dtypes, at::kFloat);
    case Conversion::kMixedFloats:
      return has_half_precision(dtypes) && contains(dtypes, at::kFloat);
    case Conversion::kIntegerValues:
      return dtypes && !(dtypes & ~kIntegers);
    case Conversion::kBoolAsBytes:
      return dtypes == bit_of(at::kBool);
    default:
      return contains(dtypes, at::kInt);
  }
}

void run_converted(const c10::OperatorHandle& op, Conversion conversion, HostKernel kernel, c10::Stack& stack) {
  const std::vector<c10::Argument>& parameters = op.schema().arguments();
  std::vector<std::pair<at::Tensor, at::Tensor>> written; // each argument, and its stand-in
  std::optional<at::ScalarType> given;
  for (size_t index = 0; index < parameters.size(); ++index) {
    c10::IValue& value = stack[stack.size() - parameters.size() + index];
    const at::Tensor tensor = value.isTensor() ? value.toTensor() : at::Tensor();
    const bool is_kept = conversion == Conversion::kIntegerValues && parameters[index].name() == "indices";
    if (tensor.defined() && !is_kept && accepted_for(conversion, tensor.scalar_type()) != tensor.scalar_type()) {
      given = tensor.scalar_type();
      value = tensor.to(accepted_for(conversion, *given));
      if (parameters[index].alias_info() && parameters[index].alias_info()->isWrite()) {
        written.emplace_back(tensor, value.toTensor());
      }
    }
  }
  conversion == Conversion::kInt32Target ? run_or_retry_in_float32(op, kernel, stack) : kernel(stack);
  for (const auto& [tensor, stand_in] : written) {
    tensor.resize_as_(stand_in).copy_(stand_in);
  }
  const bool narrows = given && conversion != Conversion::kMixedFloats && conversion != Conversion::kInt32Target;
  for (c10::IValue& result : std::span(stack.end() - op.schema().returns().size(), stack.end())) {
    if (!result.isTensor() || !result.toTensor().defined()) {
      continue;
    }
    const auto found = std::ranges::find_if(written, [&](const auto& pair) { return pair.second.is_same(result.toTensor()); });
    if (found != written.end()) {
      result = found->first;
    } else if (narrows && result.toTensor().scalar_type() == accepted_for(conversion, *given)) {
      result = result.toTensor().to(*given);
    }
  }
}

bool run_half_to_float(const c10::OperatorHandle& op, HostKernel kernel, c10::Stack& stack) {
  c10::IValue& first = stack[stack.size() - op.schema().arguments().size()];
  c10::IValue& last = stack.back(); // half_to_float, input_dtype, or the `out` of an overload that is left alone
  const at::ScalarType dtype = first.toTensor().scalar_type();
  const bool forward = last.isBool() && last.toBool() && dtype == at::kHalf;
  const bool backward = last.isInt() && last.toScalarType() == at::kHalf && dtype == at::kFloat;
  if (!forward && !backward) {
    return false;
  }
  first = first.toTensor().to(at::kFloat);
  last = forward ? c10::IValue(false) : c10::IValue(at::kFloat);
  kernel(stack);
  if (backward) {
    stack.back() = stack.back().toTensor().to(at::kHalf);
  }
  return true;
}

void run_or_retry_in_float32(const c10::OperatorHandle& op, HostKernel kernel, c10::Stack& stack) {
  c10::Stack untouched = stack;
  try {
    kernel(stack);
  } catch (const c10::Error& error) {
    const std::string_view text = error.what_without_backtrace();
    const bool lacks_dtype = text.find("not implemented for 'Half'") != text.npos ||
        text.find("not implemented for 'BFloat16'") != text.npos;
    if (!lacks_dtype) {
      throw;
    }
    stack = std::move(untouched);
    run_converted(op, Conversion::kFloat32Inside, kernel, stack);
  }
}

} // namespace drynpu

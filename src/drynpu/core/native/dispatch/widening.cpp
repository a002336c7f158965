#include "dispatch/widening.h"

#include <ATen/core/function_schema.h>

namespace drynpu {
namespace {

// Below this many multiplications, converting costs more than it saves.
constexpr int64_t kWidenFrom = 1 << 18;
// Up to this many rows, the CPU's dot-product kernel beats converting the weights.
constexpr int64_t kFewRows = 8;

bool widened[2] = {}; // bfloat16, float16

bool is_defined_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

bool pays(MatrixWork work, const at::Tensor& left, const at::Tensor& right) {
  if (left.dim() < 2 || right.dim() < 2) {
    return false;
  }
  switch (work) {
    case MatrixWork::kConvolution:
      return left.numel() * right.size(0) >= kWidenFrom / 8;
    case MatrixWork::kAttention:
      return left.numel() * right.size(-2) >= kWidenFrom;
    default:
      return left.numel() * right.size(-1) >= kWidenFrom && (left.size(-2) > kFewRows || right.stride(-2) != 1);
  }
}

} // namespace

MatrixWork matrix_work_of(const c10::FunctionSchema& schema) {
  const std::string& name = schema.name();
  if (!schema.overload_name().empty() && (schema.overload_name() != "out" || !name.ends_with("mm"))) {
    return MatrixWork::kNone;
  }
  if (name == "aten::mm" || name == "aten::bmm") {
    return MatrixWork::kProduct;
  }
  if (name == "aten::addmm" || name == "aten::baddbmm") {
    return MatrixWork::kProductPlusBias;
  }
  if (name == "aten::convolution" || name == "aten::convolution_backward") {
    return MatrixWork::kConvolution;
  }
  return name.starts_with("aten::_scaled_dot_product_flash_attention_for_cpu") ? MatrixWork::kAttention
                                                                               : MatrixWork::kNone;
}

void set_widened(at::ScalarType dtype) {
  widened[dtype == at::kHalf] = true;
}

bool is_widened(at::ScalarType dtype) {
  return (dtype == at::kHalf || dtype == at::kBFloat16) && widened[dtype == at::kHalf];
}

std::optional<at::ScalarType> dtype_to_widen(MatrixWork work, std::span<const c10::IValue> arguments) {
  if (work == MatrixWork::kNone) {
    return std::nullopt;
  }
  const size_t first = work == MatrixWork::kProductPlusBias;
  const at::ScalarType dtype = arguments[first].toTensor().scalar_type();
  if (!is_widened(dtype) || !pays(work, arguments[first].toTensor(), arguments[first + 1].toTensor())) {
    return std::nullopt;
  }
  // Mixed dtypes are left for the kernel to refuse. After query, key and value, attention also takes float32.
  for (const c10::IValue& value : work == MatrixWork::kAttention ? arguments.first(3) : arguments) {
    if (is_defined_tensor(value) && value.toTensor().scalar_type() != dtype) {
      return std::nullopt;
    }
  }
  return dtype;
}

void widen(at::ScalarType dtype, std::span<c10::IValue> arguments) {
  for (c10::IValue& value : arguments) {
    if (is_defined_tensor(value) && value.toTensor().scalar_type() == dtype) {
      value = value.toTensor().to(at::kFloat);
    }
  }
}

void narrow_results(MatrixWork work, at::ScalarType dtype, std::span<c10::IValue> results) {
  // The second of attention's two results is its log-sum-exp, which is always float32.
  const bool keeps_second = work == MatrixWork::kAttention && results.size() == 2;
  for (c10::IValue& value : keeps_second ? results.first(1) : results) {
    if (value.toTensor().defined()) {
      value = value.toTensor().to(dtype);
    }
  }
}

} // namespace drynpu

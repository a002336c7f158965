#include "values.h"

#include <ATen/EmptyTensor.h>

#include <cmath>

namespace drynpu::shapes {
namespace {

// Not zero: programs divide by a norm, and take the logarithm of a loss.
constexpr double kHarmless = 1;

// Over the whole storage, which is small.
template <class Visit>
void for_each_float(const at::Tensor& tensor, const Visit& visit) {
  const auto run = [&]<class Float>(Float) {
    auto* data = static_cast<Float*>(const_cast<void*>(tensor.storage().data()));
    std::for_each(data, data + tensor.storage().nbytes() / sizeof(Float), visit);
  };
  switch (c10::toRealValueType(tensor.scalar_type())) {
    case at::kFloat:
      return run(float{});
    case at::kDouble:
      return run(double{});
    case at::kHalf:
      return run(at::Half{});
    case at::kBFloat16:
      return run(at::BFloat16{});
    default:
      return;
  }
}

void fill(const at::Tensor& tensor, double value) {
  const Computing computing;
  try {
    tensor.fill_(value);
  } catch (const c10::Error&) { // the value is out of the type's range, or the type has no arithmetic
    make_finite(tensor, false);
  }
}

at::Tensor one_element_of(const at::Tensor& tensor) {
  const c10::DimVector ones(tensor.dim(), 1);
  const State state = state_of(tensor);
  if (!state.is_hollow() && tensor.dim() == 0) {
    return tensor;
  }
  const at::Tensor element = at::detail::empty_cpu(ones, tensor.scalar_type());
  state.is_hollow() ? fill(element, state.value) : void(element.copy_(tensor.as_strided(ones, ones)));
  return element;
}

double first_element(const c10::IValue& value) {
  const Computing computing;
  const Unobserved unobserved;
  return value.toTensor().item().toComplexDouble().real();
}

} // namespace

at::Tensor stand_in_for(const at::Tensor& tensor, const State& state) {
  const Computing computing;
  const Unobserved unobserved;
  return one_element_of(tensor).expand(tensor.sizes());
}

void make_up(const at::Tensor& tensor, double value) {
  const bool is_large = tensor.storage().nbytes() >= hollow_from;
  set_state(tensor, is_large ? Content::kHollow : Content::kMadeUp, value);
  if (!is_large) {
    const Unobserved unobserved;
    fill(tensor, value);
  }
}

void give_data(const at::Tensor& tensor, const State& state) {
  if (state.value != 0) {
    const Unobserved unobserved;
    fill(tensor.as_strided({static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize())}, {1}, 0), state.value);
  }
  set_state(tensor, Content::kMadeUp);
}

double value_of_result(const Operator& op, Values arguments) {
  // Rejection sampling, as in trunc_normal_, ends only if a draw stands for its mean.
  const std::string& name = op.schema().name();
  if (name == "aten::normal_" || name == "aten::uniform_") {
    return name == "aten::normal_" ? arguments[1].toDouble() : (arguments[1].toDouble() + arguments[2].toDouble()) / 2;
  }
  if (op.keeps_truth) {
    return state_of(arguments[0].toTensor()).value != 0;
  }
  if (!op.is_pointwise) {
    return kHarmless;
  }
  const Computing computing;
  const Unobserved unobserved;
  try {
    c10::Stack stack;
    for (const c10::IValue& value : arguments) {
      const bool is_out = op.schema().arguments()[stack.size()].is_out();
      stack.push_back(with_tensors(value, [&](const at::Tensor& tensor) {
        return is_out ? at::Tensor(at::detail::empty_cpu({0}, tensor.scalar_type())) : one_element_of(tensor);
      }));
    }
    op.on_cpu.callBoxed(op.handle, kCpu, &stack);
    const double value = first_element(stack[0]);
    return std::isfinite(value) ? value : kHarmless;
  } catch (const c10::Error&) { // as for a division by a zero that was made up
    return kHarmless;
  }
}

bool holds_infinity(Values arguments) {
  bool found = false;
  for (const c10::IValue& value : arguments) {
    found |= value.isDouble() && std::isinf(value.toDouble());
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (tensor.storage().nbytes() < hollow_from) {
        for_each_float(tensor, [&](auto& number) { found |= std::isinf(+number); });
      }
    });
  }
  return found;
}

void make_finite(const at::Tensor& tensor, bool keeps_infinity) {
  if (tensor.storage().nbytes() < hollow_from) {
    for_each_float(tensor, [&](auto& number) {
      if (keeps_infinity ? std::isnan(+number) : !std::isfinite(+number)) {
        number = kHarmless;
      }
    });
  }
}

} // namespace drynpu::shapes

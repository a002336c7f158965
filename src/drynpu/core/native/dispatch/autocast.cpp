// Autocast as one boxed kernel: torch's templates would take longer to compile than the rest of the core.
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include <span>

#include "dispatch/kernel_scope.h"
#include "dispatch/registration.h"
#include "dispatch/verdicts.h"
#include "streams/cards.h"
#include "torch_compat.h"

namespace drynpu {
namespace {

enum class CastPolicy { kLowerPrecision, kFloat32, kFloat32UnlessGiven, kWidest, kRefused };

constexpr auto kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;

bool is_castable(const c10::IValue& value) {
  if (!value.isTensor()) {
    return false;
  }
  const at::Tensor& tensor = value.toTensor();
  return tensor.defined() && tensor.is_privateuseone() && tensor.is_floating_point() &&
      tensor.scalar_type() != at::kDouble;
}

void cast_all(std::span<c10::IValue> values, at::ScalarType dtype) {
  for (c10::IValue& value : values) {
    if (is_castable(value)) {
      value = at::autocast::cached_cast(dtype, value.toTensor(), kNpu);
    } else if (value.isTensorList()) {
      std::vector<at::Tensor> tensors = value.toTensorVector();
      for (at::Tensor& tensor : tensors) {
        tensor = at::autocast::cached_cast(dtype, tensor, kNpu);
      }
      value = tensors;
    }
  }
}

at::ScalarType widest(std::span<c10::IValue> values) {
  at::ScalarType dtype = at::autocast::get_autocast_dtype(kNpu);
  for (const c10::IValue& value : values) {
    if (is_castable(value)) {
      dtype = c10::promoteTypes(dtype, value.toTensor().scalar_type());
    }
  }
  return dtype;
}

class AutocastKernel final : public c10::OperatorKernel {
 public:
  explicit AutocastKernel(CastPolicy policy) : policy_(policy) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack) {
    const c10::impl::ExcludeDispatchKeyGuard once(kAutocastKey);
    const std::span<c10::IValue> values(stack->end() - op.schema().arguments().size(), stack->end());
    switch (policy_) {
      case CastPolicy::kLowerPrecision:
        cast_all(values, at::autocast::get_autocast_dtype(kNpu));
        break;
      case CastPolicy::kFloat32:
        cast_all(values, at::kFloat);
        break;
      case CastPolicy::kFloat32UnlessGiven:
        if (c10::IValue& dtype = values[op.schema().argumentIndexWithName("dtype").value()];
            dtype.isNone() && is_castable(values[0])) {
          dtype = at::kFloat;
        }
        break;
      case CastPolicy::kWidest:
        cast_all(values, widest(values));
        break;
      case CastPolicy::kRefused:
        in_kernel() ? void() : refuse("autocast-bce", op.schema().name());
        cast_all(values, at::kFloat);
    }
    op.callBoxed(stack);
  }

 private:
  const CastPolicy policy_;
};

torch::Library* open_autocast_library() {
  auto* others = new torch::Library(torch::Library::IMPL, "_", kAutocastKey, __FILE__, __LINE__);
  others->fallback(torch::CppFunction::makeFallthrough());
  return new torch::Library(torch::Library::IMPL, "aten", kAutocastKey, __FILE__, __LINE__);
}

} // namespace

void register_autocast(const std::string& overload, const std::string& policy) {
  using enum CastPolicy;
  const std::map<std::string, CastPolicy> named{
      {"lower-precision", kLowerPrecision}, {"float32", kFloat32}, {"float32-unless-given", kFloat32UnlessGiven},
      {"widest", kWidest}, {"refused", kRefused}};
  static torch::Library* const library = open_autocast_library();
  library->impl(overload.c_str(), torch::CppFunction::makeFromBoxedFunctor(std::make_unique<AutocastKernel>(named.at(policy))));
}

} // namespace drynpu

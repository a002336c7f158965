// The level in force, and the kernel that stands in for each operator. The device's boxed kernel asks for both.
#include <ATen/Context.h>
#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <unordered_map>

#include "kernels.h"
#include "simd.h"

#define DRYNPU_API extern "C" __attribute__((visibility("default")))

namespace drynpu {
namespace {

// Replaces the arguments on the stack by the results, or returns false and leaves them.
using Substitute = std::function<bool(c10::Stack&, int level)>;

// The values of drynpu.determinism.operators.Treatment.
enum class Treatment {
  kExact, kOrderedWrites, kProduct, kProductPlusBias, kConvolution, kAttention, kReduction, kPointwise,
  kScaledSum, kAlongLastDimension, kOnContiguous, kGatedLinearUnit, kBatchNorm, kUnpromised
};

std::unordered_map<std::string, Treatment> treatments; // by name, without "aten::" or an in-place underscore
std::atomic<int> process_level{0};
thread_local int scope_level = -1;

int level_now() {
  if (scope_level >= 0) {
    return scope_level;
  }
  return at::globalContext().deterministicAlgorithms() ? std::max(process_level.load(), 1) : 0;
}

std::string family_of(const c10::FunctionSchema& schema) {
  std::string name = schema.name();
  if (name.ends_with("_") && !name.ends_with("__")) {
    name.pop_back();
  }
  return name;
}

Treatment treatment_of(const c10::OperatorHandle& op, const std::optional<c10::OperatorHandle>& functional) {
  const std::string family = family_of(op.schema());
  if (const auto found = treatments.find(family); found != treatments.end()) {
    return found->second;
  }
  return functional && functional->hasTag(at::Tag::pointwise) ? Treatment::kPointwise : Treatment::kUnpromised;
}

// The overload that returns new tensors where `op` writes in place or to `out`.
std::optional<c10::OperatorHandle> functional_form(const c10::OperatorHandle& op) {
  if (!op.schema().is_mutable()) {
    return op;
  }
  std::vector<c10::Argument> inputs = op.schema().arguments();
  std::erase_if(inputs, [](const c10::Argument& argument) { return argument.is_out(); });
  const auto same = [](const c10::Argument& a, const c10::Argument& b) { return a.name() == b.name() && *a.type() == *b.type(); };
  const std::string family = family_of(op.schema());
  for (const c10::OperatorName& name : c10::Dispatcher::singleton().getAllOpNames()) {
    const auto other = name.name == family ? c10::Dispatcher::singleton().findSchema(name) : std::nullopt;
    if (other && !other->schema().is_mutable() && std::ranges::equal(inputs, other->schema().arguments(), same)) {
      return other;
    }
  }
  return std::nullopt;
}

bool has_inexact_tensor(Arguments arguments, bool (*counts)(at::ScalarType)) {
  return std::ranges::any_of(arguments, [&](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() && value.toTensor().numel() > 0 &&
        !value.toTensor().unsafeGetTensorImpl()->is_wrapped_number() && counts(value.toTensor().scalar_type());
  });
}

bool is_inexact(at::ScalarType dtype) {
  return at::isFloatingType(dtype) || at::isComplexType(dtype);
}

bool is_too_wide(at::ScalarType dtype) {
  return is_inexact(dtype) && !is_supported(dtype);
}

void admit(const c10::OperatorHandle& op, int level, const char* what) {
  static std::mutex mutex;
  static std::unordered_set<std::string> admitted;
  const std::string name = family_of(op.schema());
  if (std::lock_guard lock(mutex); !admitted.insert(name + what).second) {
    return;
  }
  TORCH_WARN(
      "drynpu: deterministic level ", level, " cannot keep its promise for ", name, what,
      ": its bits may depend on the batch or on the number of threads.");
}

// A few kernels add in whatever order their threads arrive, unless torch's own flag is on.
bool run_with_ordered_writes(const c10::OperatorHandle& op, c10::Stack& stack) {
  at::Context& context = at::globalContext();
  if (context.deterministicAlgorithms()) {
    return false;
  }
  context.setDeterministicAlgorithms(true, /*warn_only=*/true);
  const auto restore = c10::make_scope_exit([&] { context.setDeterministicAlgorithms(false, false); });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  return true;
}

Kernel kernel_for(Treatment treatment) {
  switch (treatment) {
    case Treatment::kProduct: return product;
    case Treatment::kProductPlusBias: return product_plus_bias;
    case Treatment::kConvolution: return convolution;
    case Treatment::kAttention: return attention;
    case Treatment::kReduction: return reduction;
    case Treatment::kPointwise: case Treatment::kScaledSum: return pointwise;
    case Treatment::kAlongLastDimension: return along_last_dimension;
    case Treatment::kOnContiguous: case Treatment::kBatchNorm: return on_contiguous;
    case Treatment::kGatedLinearUnit: return gated_linear_unit;
    default: return nullptr;
  }
}

// Puts functional results where an in-place or `out=` overload would have. False if torch is to refuse them.
bool deliver(const c10::OperatorHandle& op, Arguments arguments, size_t input_count, Results& results) {
  if (!op.schema().is_mutable()) {
    return true;
  }
  const bool in_place = input_count == arguments.size();
  const Arguments targets = in_place ? arguments.first(1) : arguments.subspan(input_count);
  for (size_t index = 0; index < targets.size(); ++index) {
    const at::Tensor& target = targets[index].toTensor();
    if (target.scalar_type() != results[index].scalar_type() || (in_place && target.sizes() != results[index].sizes())) {
      return false;
    }
  }
  for (size_t index = 0; index < targets.size(); ++index) {
    const at::Tensor& target = targets[index].toTensor();
    at::native::resize_output(target, results[index].sizes());
    results[index] = target.copy_(results[index]);
  }
  return true;
}

Substitute substitute_for(const c10::OperatorHandle& op) {
  if (!op.schema().name().starts_with("aten::")) {
    return nullptr; // a library's own operator answers for itself
  }
  const auto functional = functional_form(op);
  const Treatment treatment = treatment_of(op, functional);
  if (treatment == Treatment::kExact) {
    return nullptr;
  }
  if (treatment == Treatment::kOrderedWrites) {
    return [op](c10::Stack& stack, int) { return run_with_ordered_writes(op, stack); };
  }
  const bool is_product = treatment == Treatment::kProduct || treatment == Treatment::kProductPlusBias;
  const Kernel kernel = functional ? kernel_for(treatment) : nullptr;
  return [=](c10::Stack& stack, int level) {
    const Arguments arguments(stack.end() - op.schema().arguments().size(), stack.end());
    if (level < (is_product ? 2 : 3) || (treatment != Treatment::kPointwise && !has_inexact_tensor(arguments, is_inexact))) {
      return false;
    }
    if (!kernel) {
      admit(op, level, "");
      return false;
    }
    const Arguments inputs = arguments.first(functional->schema().arguments().size());
    if (treatment == Treatment::kScaledSum && inputs.back().isScalar() && inputs.back().toScalar().equal(1)) {
      return false; // a plain sum is rounded once, in vectors and out of them
    }
    if (treatment == Treatment::kBatchNorm && inputs[5].toBool() && inputs[0].toTensor().size(0) > 1) {
      admit(op, level, " in training");
    }
    Results results = kernel(*functional, inputs);
    if (results.empty() || !deliver(op, arguments, inputs.size(), results)) {
      if (has_inexact_tensor(arguments, is_too_wide)) {
        admit(op, level, " in this dtype");
      }
      return false;
    }
    stack.resize(stack.size() - arguments.size());
    stack.insert(stack.end(), std::make_move_iterator(results.begin()), std::make_move_iterator(results.end()));
    return true;
  };
}

} // namespace

DRYNPU_API void drynpu_treat(const char* family, int treatment) {
  treatments[family] = static_cast<Treatment>(treatment);
}

DRYNPU_API void drynpu_set_process_level(int level) {
  process_level = level;
}

DRYNPU_API void drynpu_set_scope_level(int level) {
  scope_level = level;
}

DRYNPU_API const char* drynpu_instruction_set() {
  return simd().name;
}

DRYNPU_API int drynpu_level() {
  return level_now();
}

DRYNPU_API void drynpu_find_substitute(const c10::OperatorHandle& op, Substitute& found) {
  found = substitute_for(op);
}

} // namespace drynpu

// The level in force, and the kernel that stands in for each operator. The device's boxed kernel asks for both.
#include <ATen/Context.h>
#include <ATen/native/Resize.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <atomic>
#include <unordered_map>

#include "kernels.h"
#include "simd.h"
#include "tasks.h"

namespace drynpu {
namespace {

// Replaces the arguments on the stack by the results, or returns false and leaves them.
using Substitute = std::function<bool(c10::Stack&, int level)>;

// drynpu.determinism.operators.Treatment explains them.
enum class Treatment {
  kExact, kOrderedWrites, kProduct, kProductPlusBias, kConvolution, kAttention, kReduction, kPointwise,
  kScaledSum, kAlongLastDimension, kOnContiguous, kGatedLinearUnit, kBatchNorm, kExactIfReal, kOnOneThread,
  kFillsAtRandom, kUnpromised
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

template <class Test>
bool any_tensor(Arguments arguments, Test test) {
  return std::ranges::any_of(arguments, [&](const c10::IValue& value) {
    return value.isList() ? any_tensor({value.toListRef().data(), value.toListRef().size()}, test)
                          : value.isTensor() && value.toTensor().defined() && test(value.toTensor());
  });
}

bool has_sparse_tensor(Arguments arguments) {
  return any_tensor(arguments, [](const at::Tensor& tensor) { return tensor.is_sparse(); });
}

// Among the tensors that hold values, or asked for by a `dtype` argument.
bool has_dtype(const c10::OperatorHandle& op, Arguments arguments, bool (*counts)(at::ScalarType)) {
  const auto holds_it = [&](const at::Tensor& tensor) {
    return tensor.numel() > 0 && !tensor.unsafeGetTensorImpl()->is_wrapped_number() && counts(tensor.scalar_type());
  };
  if (any_tensor(arguments, holds_it)) {
    return true;
  }
  const auto position = op.schema().argumentIndexWithName("dtype");
  return position && arguments[*position].isInt() && counts(arguments[*position].toScalarType());
}

bool is_inexact(at::ScalarType dtype) {
  return at::isFloatingType(dtype) || at::isComplexType(dtype);
}

bool is_too_wide(at::ScalarType dtype) {
  return is_inexact(dtype) && !is_supported(dtype);
}

bool is_complex(at::ScalarType dtype) {
  return at::isComplexType(dtype);
}

// Warns, through determinism/unpromised.py.
void admit(const c10::OperatorHandle& op, int level, const char* what) {
  static const auto warn = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu::admit", "");
  // torch hands a Python kernel's call to any active dispatch mode.
  const c10::impl::TorchDispatchModeTLS modes = c10::impl::TorchDispatchModeTLS::get_state();
  const c10::impl::ForceDispatchKeyGuard keys;
  c10::impl::TorchDispatchModeTLS::set_state({});
  const auto restore = c10::make_scope_exit([&] { c10::impl::TorchDispatchModeTLS::set_state(modes); });
  c10::Stack stack{level, family_of(op.schema()) + what};
  warn.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// Inside a task, torch's kernel does not cut its work into a piece for each thread.
bool run_on_one_thread(const c10::OperatorHandle& op, c10::Stack& stack) {
  for_each_task(2, true, [&](int64_t task) {
    if (task == 0) { // the calling thread's
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
    }
  });
  return true;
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
    case Treatment::kPointwise: case Treatment::kScaledSum: case Treatment::kExactIfReal: return pointwise;
    case Treatment::kAlongLastDimension: return along_last_dimension;
    case Treatment::kOnContiguous: case Treatment::kBatchNorm: return on_contiguous;
    case Treatment::kGatedLinearUnit: return gated_linear_unit;
    default: return nullptr;
  }
}

// Puts functional results where an in-place or `out=` overload would have. False if they do not fit there.
bool deliver(const c10::OperatorHandle& op, Arguments arguments, size_t input_count, bool casts, Results& results) {
  if (!op.schema().is_mutable()) {
    return true;
  }
  const bool in_place = input_count == arguments.size();
  const Arguments targets = in_place ? arguments.first(1) : arguments.subspan(input_count);
  for (size_t index = 0; index < targets.size(); ++index) {
    const at::Tensor& target = targets[index].toTensor();
    const at::ScalarType given = results[index].scalar_type();
    const bool fits = given == target.scalar_type() || (casts && at::canCast(given, target.scalar_type()));
    if (!fits || (in_place && target.sizes() != results[index].sizes())) {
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

// Whether torch's own kernel keeps the promise for this call anyway.
bool is_exact(const c10::OperatorHandle& op, Treatment treatment, Arguments arguments) {
  switch (treatment) {
    case Treatment::kPointwise: // integers can give floats
      return false;
    case Treatment::kExactIfReal:
      return !has_dtype(op, arguments, is_complex);
    case Treatment::kOnOneThread: // `out` is still empty
      return !any_tensor(arguments, [](const at::Tensor& out) { return is_inexact(out.scalar_type()); });
    case Treatment::kFillsAtRandom:
      return !arguments[0].isTensor() ? !arguments[1].isTensor() || op.schema().arguments()[1].is_out()
                                      : op.schema().is_mutable() && !op.schema().arguments().back().is_out();
    case Treatment::kScaledSum: { // a plain sum is rounded once, in vectors and out of them
      const c10::IValue& alpha = arguments[op.schema().argumentIndexWithName("alpha").value_or(0)];
      return (alpha.isScalar() && alpha.toScalar().equal(1)) || !has_dtype(op, arguments, is_inexact);
    }
    default:
      return !has_dtype(op, arguments, is_inexact) &&
          !(treatment == Treatment::kUnpromised && op.hasTag(at::Tag::nondeterministic_seeded));
  }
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
    return [op](c10::Stack& stack, int) {
      return !has_sparse_tensor(Arguments(stack).last(op.schema().arguments().size())) && run_with_ordered_writes(op, stack);
    };
  }
  const bool is_product = treatment == Treatment::kProduct || treatment == Treatment::kProductPlusBias;
  const Kernel kernel = functional ? kernel_for(treatment) : nullptr;
  return [=](c10::Stack& stack, int level) {
    const Arguments arguments(stack.end() - op.schema().arguments().size(), stack.end());
    if (level < (is_product ? 2 : 3) || is_exact(op, treatment, arguments)) {
      return false;
    }
    if (treatment == Treatment::kOnOneThread) {
      return run_on_one_thread(op, stack);
    }
    if (!kernel || has_sparse_tensor(arguments)) {
      admit(op, level, kernel ? " on sparse tensors" : op.schema().name() == "aten::bernoulli_" ? ", as in dropout" : "");
      return false;
    }
    const Arguments inputs = arguments.first(functional->schema().arguments().size());
    if (treatment == Treatment::kBatchNorm && inputs[5].toBool() && inputs[0].toTensor().size(0) > 1) {
      admit(op, level, " in training");
    }
    Results results = kernel(*functional, inputs);
    if (results.empty()) {
      if (has_dtype(op, arguments, is_too_wide) && kernel != pointwise) {
        admit(op, level, " in this dtype");
      }
      return false;
    }
    if (!deliver(op, arguments, inputs.size(), /*casts=*/kernel == pointwise, results)) {
      op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack); // which may well refuse it
      admit(op, level, " into a tensor of another dtype");
      return true;
    }
    stack.resize(stack.size() - arguments.size());
    stack.insert(stack.end(), std::make_move_iterator(results.begin()), std::make_move_iterator(results.end()));
    return true;
  };
}

// These draw for each sample of a batch, by kernels that otherwise only make new tensors.
void draw_like(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
  if (level_now() == 3 && keys.has_backend(c10::BackendComponent::PrivateUse1Bit)) {
    admit(op, 3, "");
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
}

void find_substitute(const c10::OperatorHandle& op, Substitute& found) {
  found = substitute_for(op);
}

// Returns the addresses of the two functions that the device calls.
std::tuple<int64_t, int64_t> install(const c10::Dict<std::string, std::string>& by_family) {
  using enum Treatment;
  const std::unordered_map<std::string, Treatment> named{
      {"EXACT", kExact}, {"ORDERED_WRITES", kOrderedWrites}, {"PRODUCT", kProduct}, {"PRODUCT_PLUS_BIAS", kProductPlusBias},
      {"CONVOLUTION", kConvolution}, {"ATTENTION", kAttention}, {"REDUCTION", kReduction}, {"POINTWISE", kPointwise},
      {"SCALED_SUM", kScaledSum}, {"ALONG_LAST_DIMENSION", kAlongLastDimension}, {"ON_CONTIGUOUS", kOnContiguous},
      {"GATED_LINEAR_UNIT", kGatedLinearUnit}, {"BATCH_NORM", kBatchNorm}, {"EXACT_IF_REAL", kExactIfReal},
      {"ON_ONE_THREAD", kOnOneThread}, {"FILLS_AT_RANDOM", kFillsAtRandom}};
  for (const auto& entry : by_family) {
    treatments[entry.key()] = named.at(entry.value());
  }
  auto* above_kernels = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  for (const char* name : {"rand_like", "randn_like", "randint_like", "randint_like.low_dtype"}) {
    above_kernels->impl(name, torch::CppFunction::makeFromBoxedFunction<&draw_like>());
  }
  return {reinterpret_cast<int64_t>(&level_now), reinterpret_cast<int64_t>(&find_substitute)};
}

} // namespace

TORCH_LIBRARY(drynpu_invariant, library) {
  library.def("install", install);
  library.def("set_process_level", [](int64_t level) { process_level = level; });
  library.def("set_scope_level", [](std::optional<int64_t> level) { scope_level = level.value_or(-1); });
  library.def("instruction_set", [] { return std::string(simd().name); });
}

} // namespace drynpu

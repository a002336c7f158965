#include "dispatch/verdicts.h"

#include <pthread.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include "python_calls.h"

namespace drynpu {
namespace {

constexpr size_t kMostRemembered = 1 << 16;

// Giving a note again only raises its count, which lives in a mapped file, one for each line that met it.
struct Remembered {
  Verdict verdict;
  std::vector<int64_t> counters;
};

std::atomic<size_t> generation{0};
thread_local bool remembers = true;
thread_local std::unordered_map<size_t, Remembered> remembered;

c10::Stack call_python(const c10::OperatorHandle& op, c10::Stack stack) {
  call_in_python(op, stack);
  // The answer starts with the error, if any. Raised here, its traceback ends at the user's line.
  const std::string &type = stack[0].toStringRef(), &text = stack[1].toStringRef();
  TORCH_CHECK_WITH(OutOfMemoryError, type != "MemoryError", text);
  TORCH_CHECK_NOT_IMPLEMENTED(type != "NotImplementedError", text);
  TORCH_CHECK_VALUE(type != "ValueError", text);
  TORCH_CHECK_INDEX(type != "IndexError", text);
  TORCH_CHECK_TYPE(type != "TypeError", text);
  TORCH_CHECK(type.empty(), text);
  return stack;
}

// Enums go to Python by name.
c10::IValue for_python(const c10::IValue& value, const c10::TypePtr& declared) {
  if (value.isInt() && kind_of(declared) == c10::TypeKind::ScalarTypeType) {
    return std::string(c10::getDtypeNames(value.toScalarType()).first);
  }
  return value.isInt() && kind_of(declared) == c10::TypeKind::MemoryFormatType ? c10::str(value.toMemoryFormat()) : value;
}

size_t describe(size_t hash, const c10::IValue& value) {
  if (value.isList()) {
    return mix(std::accumulate(value.toListRef().begin(), value.toListRef().end(), hash, describe), value.toListRef().size());
  }
  if (value.isGenerator()) {
    return mix(hash, value.toGenerator().device().type());
  }
  if (!value.isTensor() || !value.toTensor().defined()) {
    return mix(hash, value.isBool(), value.isTensor() || value.isComplexDouble() ? -1 : c10::IValue::hash(value));
  }
  const at::Tensor& tensor = value.toTensor();
  hash = mix(hash, tensor.scalar_type(), tensor.key_set().raw_repr(), tensor.get_device(), tensor.requires_grad());
  for (int64_t dim = 0; dim < tensor.dim(); ++dim) {
    hash = mix(hash, tensor.size(dim), tensor.is_sparse() ? 0 : tensor.stride(dim));
  }
  return hash;
}

bool is_traced(const c10::IValue& value) {
  return value.isList() ? std::ranges::any_of(value.toListRef(), is_traced)
                        : value.isSymInt() || value.isSymFloat() ||
          (value.isTensor() && (value.toTensor().key_set().has_any(c10::python_ks) || value.toTensor().is_nested()));
}

size_t variable(const char* name) {
  const char* value = std::getenv(name);
  return value ? std::hash<std::string_view>()(value) : 0;
}

} // namespace

Verdict judge(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments, size_t signature, bool has_predicate) {
  const bool is_repeatable = remembers && std::ranges::none_of(arguments, is_traced);
  const bool in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  if (is_repeatable) {
    signature = has_predicate ? std::accumulate(arguments.begin(), arguments.end(), signature, describe) : signature;
    signature = mix(signature, reinterpret_cast<size_t>(&op.schema()), generation.load(), in_backward);
    signature = mix(signature, variable("PYTEST_CURRENT_TEST"), variable("TORCH_NPU_FALLBACK_CPU_DISABLE"));
    const auto found = remembered.find(with_frames(signature, [](size_t key, _object*) { return remembered.contains(key); }));
    if (found != remembered.end()) {
      for (const int64_t counter : found->second.counters) {
        __atomic_add_fetch(reinterpret_cast<int64_t*>(counter), 1, __ATOMIC_RELAXED);
      }
      return found->second.verdict;
    }
  }
  static const auto in_python = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu::judge", "");
  c10::impl::GenericDict named(c10::StringType::get(), c10::AnyType::get());
  for (size_t position = 0; const c10::Argument& argument : op.schema().arguments()) {
    named.insert(argument.name(), for_python(arguments[position++], argument.real_type()));
  }
  const c10::Stack answer = call_python(in_python, {c10::toString(op.operator_name()), named, in_backward});
  const Verdict verdict{answer[2].to<std::vector<std::string>>(), answer[3].toBool()};
  if (is_repeatable && !answer[5].isNone()) {
    if (remembered.size() >= kMostRemembered) {
      remembered.clear();
    }
    int64_t frames = answer[5].toInt();
    // The code is kept alive, so that its address stays its own.
    const size_t key = with_frames(signature, [&](size_t, _object* code) { return Py_IncRef(code), frames-- == 0; });
    remembered[key] = {verdict, answer[4].toIntVector()};
  }
  return verdict;
}

void refuse(const char* rule, std::string_view operator_name, const std::string& detail) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu::refuse", "");
  call_python(op, {rule, std::string(operator_name), detail});
}

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  library.def("refuse(str rule, str operator, str detail) -> (str error_type, str error)");
  // With `frames`, the verdict is remembered for this many of Python's frames.
  library.def(
      "judge(str operator, Dict(str, Any) arguments, bool in_backward) -> "
      "(str error_type, str error, str[] notes, bool was_refused, int[] counters, int? frames)");
  library.def("forget_verdicts", [] { ++generation; });
  library.def("remember_verdicts", [](bool is_on) { return std::exchange(remembers, is_on); });
  pthread_atfork(nullptr, nullptr, [] { ++generation; }); // the counters are the parent's
}

} // namespace drynpu

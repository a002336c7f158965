#include "outline.h"

#include <ATen/EmptyTensor.h>

#include <bit>

#include "contents.h"

namespace drynpu::shapes {
namespace {

constexpr size_t kMostKept = 1 << 15;

using Signature = std::vector<int64_t>;

// False for a value that cannot be told from another.
bool add_to(Signature& signature, const c10::IValue& value, bool is_pointwise) {
  signature.push_back(static_cast<int64_t>(value.tag));
  if (value.isTensor() && value.toTensor().defined()) {
    const at::Tensor& tensor = value.toTensor();
    signature.insert(signature.end(), {static_cast<int64_t>(tensor.scalar_type()), tensor.dim(), tensor.unsafeGetTensorImpl()->is_wrapped_number()});
    signature.insert(signature.end(), tensor.sizes().begin(), tensor.sizes().end());
    signature.insert(signature.end(), tensor.strides().begin(), tensor.strides().end());
  } else if (value.isList()) {
    signature.push_back(value.toListRef().size());
    return std::ranges::all_of(value.toListRef(), [&](const c10::IValue& item) { return add_to(signature, item, is_pointwise); });
  } else if (value.isDouble()) { // an optimizer's factors change at every step
    signature.push_back(is_pointwise ? 0 : std::bit_cast<int64_t>(value.toDouble()));
  } else if (value.isInt() || value.isBool() || value.isString()) {
    signature.push_back(c10::IValue::hash(value));
  } else {
    return value.isNone() || value.isTensor() || value.isGenerator() || value.isDevice() || is_pointwise;
  }
  return true;
}

at::Tensor as_meta(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    return tensor;
  }
  return at::detail::empty_strided_meta(tensor.sizes(), tensor.strides(), tensor.scalar_type());
}

Shape shape_of(const at::Tensor& tensor) {
  // A meta kernel that is written with other operators may answer with a view.
  const bool is_dense = tensor.is_non_overlapping_and_dense();
  return {c10::DimVector(tensor.sizes()), is_dense ? c10::DimVector(tensor.strides()) : c10::contiguous_strides(tensor.sizes()), tensor.scalar_type()};
}

// torch's Python replaces most meta kernels. The one from C++ is quicker, and is the very code of the CPU's kernel.
const c10::KernelFunction* meta_kernel(const c10::OperatorHandle& op) {
  const c10::impl::OperatorEntry& entry = op.operatorDef_->op;
  for (const c10::DispatchKey key : {kShapeKey, c10::DispatchKey::Meta}) {
    if (const auto found = entry.kernels_.find(key); found != entry.kernels_.end()) {
      return &found->second.back().kernel;
    }
  }
  return op.hasComputedKernelForDispatchKey(c10::DispatchKey::Meta) ? &entry.lookup(c10::DispatchKeySet(c10::DispatchKey::Meta)) : nullptr;
}

bool mixes_floats(Values arguments) {
  std::optional<at::ScalarType> first;
  bool mixes = false;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      mixes |= first.value_or(tensor.scalar_type()) != tensor.scalar_type();
      first = tensor.scalar_type();
    });
  }
  return mixes;
}

std::shared_ptr<const Outline> work_out(const Operator& op, Values arguments) {
  const c10::KernelFunction* kernel = meta_kernel(op.handle);
  if (!kernel || (op.is_product && mixes_floats(arguments))) {
    return nullptr;
  }
  const Unobserved unobserved;
  c10::Stack given;
  for (const c10::IValue& value : arguments) {
    given.push_back(value.isDevice() ? c10::IValue(c10::Device(c10::kMeta)) : value.isGenerator() ? c10::IValue() : with_tensors(value, as_meta));
  }
  c10::Stack stack = given;
  try {
    kernel->callBoxed(op.handle, c10::DispatchKeySet(c10::DispatchKey::Meta), &stack);
  } catch (const std::exception& error) {
    if (std::string_view(error.what()).starts_with("KeyboardInterrupt")) {
      throw;
    }
    return nullptr;
  }
  auto outline = std::make_shared<Outline>();
  for (size_t position = 0; position < given.size(); ++position) {
    if (op.writes(position)) {
      for_each_tensor(given[position], [&](const at::Tensor& tensor) { outline->written.push_back(shape_of(tensor)); });
    }
  }
  static const at::Tensor& place = *new at::Tensor(at::detail::empty_meta({0}, at::kByte));
  for (size_t position = 0; position < stack.size(); ++position) {
    const auto note = [&](const at::Tensor& tensor) { return outline->made.push_back(shape_of(tensor)), place; };
    outline->results.push_back(op.schema().returns()[position].alias_info() ? c10::IValue() : with_tensors(stack[position], note));
  }
  return outline;
}

} // namespace

std::shared_ptr<const Outline> outline_of(const Operator& op, Values arguments) {
  thread_local std::unordered_map<Signature, std::shared_ptr<const Outline>, c10::hash<Signature>> known;
  Signature signature{reinterpret_cast<int64_t>(&op), static_cast<int64_t>(c10::get_default_dtype_as_scalartype())};
  if (!std::ranges::all_of(arguments, [&](const c10::IValue& value) { return add_to(signature, value, op.is_pointwise); })) {
    return work_out(op, arguments);
  }
  if (const auto found = known.find(signature); found != known.end()) {
    return found->second;
  }
  const auto outline = work_out(op, arguments);
  if (known.size() >= kMostKept) {
    known.clear();
  }
  return known[std::move(signature)] = outline;
}

} // namespace drynpu::shapes

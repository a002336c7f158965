// torch's own kernels, given the data in an arrangement in which they treat every sample alike.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/from_blob.h>

#include <mutex>

#include "kernels.h"
#include "tasks.h"

namespace drynpu {
namespace {

// A kernel's vector body and its scalar tail round differently. No length that is a multiple of this has a tail.
constexpr int64_t kVectorUnit = 64;
constexpr int64_t kAlwaysSerial = 2048; // no kernel splits fewer values among threads
constexpr int64_t kChunk = 32768;

bool is_tensor(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().defined();
}

// A 0-dim tensor beside others stays as it is: type promotion treats it apart.
bool is_operand(const c10::IValue& value, at::IntArrayRef shape) {
  return is_tensor(value) && (value.toTensor().dim() > 0 || shape.empty());
}

Results call(const c10::OperatorHandle& op, c10::Stack stack) {
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
  Results results;
  for (c10::IValue& value : stack) {
    results.push_back(value.isNone() ? at::Tensor() : std::move(value).toTensor());
  }
  return results;
}

// `count` values of a contiguous tensor, padded to whole vectors with copies of the first.
at::Tensor chunk_of(const at::Tensor& flat, int64_t start, int64_t count) {
  const size_t size = flat.itemsize();
  char* const source = static_cast<char*>(const_cast<void*>(flat.const_data_ptr())) + start * size;
  if (count % kVectorUnit == 0) {
    return at::from_blob(source, {count}, flat.options());
  }
  const at::Tensor padded = at::detail::empty_cpu({divide_up(count, kVectorUnit) * kVectorUnit}, flat.scalar_type());
  char* const target = static_cast<char*>(padded.mutable_data_ptr());
  std::memcpy(target, source, count * size);
  for (int64_t index = count; index < padded.numel(); ++index) {
    std::memcpy(target + index * size, source, size);
  }
  return padded;
}

// The layout that torch's kernel would have given.
at::Tensor laid_out_like(const at::Tensor& model, const at::Tensor& result) {
  const bool differs = result.defined() && model.sizes() == result.sizes() && !model.is_contiguous();
  return differs ? at::empty_like(model, result.scalar_type()).copy_(result) : result;
}

} // namespace

Results pointwise(const c10::OperatorHandle& op, Arguments arguments) {
  at::DimVector shape;
  at::Tensor first;
  for (const c10::IValue& value : arguments) {
    if (is_tensor(value)) {
      shape = at::infer_size_dimvector(shape, value.toTensor().sizes());
      first = first.defined() ? first : value.toTensor();
    }
  }
  const int64_t total = c10::multiply_integers(shape), threads = at::get_num_threads();
  if (total == 0 || (shape.empty() && op.schema().arguments().size() > 1)) {
    return {};
  }
  c10::Stack flat(arguments.begin(), arguments.end());
  for (c10::IValue& value : flat) {
    if (is_operand(value, shape)) {
      const at::Tensor& operand = value.toTensor();
      value = (operand.sizes() == at::IntArrayRef(shape) ? operand : operand.expand(shape)).resolve_conj().resolve_neg().contiguous();
    }
  }
  Results results;
  if (total % kVectorUnit == 0 && (total <= kAlwaysSerial || threads == 1)) {
    results = call(op, std::move(flat));
  } else {
    // Inside a task the kernel stays on one thread, so it cuts no new tails.
    const int64_t share = total <= kAlwaysSerial ? total : divide_up(total, threads);
    const int64_t chunk = std::min(kChunk, divide_up(share, kVectorUnit) * kVectorUnit);
    std::once_flag allocated;
    const bool inference = c10::InferenceMode::is_enabled();
    for_each_task(divide_up(total, chunk), true, [&](int64_t task) {
      const c10::InferenceMode as_the_caller(inference);
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      const int64_t start = task * chunk, count = std::min(chunk, total - start);
      c10::Stack stack = flat;
      for (c10::IValue& value : stack) {
        value = is_operand(value, shape) ? chunk_of(value.toTensor(), start, count) : value;
      }
      const Results parts = call(op, std::move(stack));
      std::call_once(allocated, [&] {
        for (const at::Tensor& part : parts) {
          results.push_back(at::detail::empty_cpu(shape, part.scalar_type()));
        }
      });
      for (size_t index = 0; index < parts.size(); ++index) {
        const size_t size = parts[index].itemsize();
        std::memcpy(static_cast<char*>(results[index].data_ptr()) + start * size, parts[index].const_data_ptr(), count * size);
      }
    });
  }
  for (at::Tensor& result : results) {
    result = laid_out_like(first, result);
  }
  return results;
}

// Along the last dimension, the softmax family works a whole line at a time.
Results along_last_dimension(const c10::OperatorHandle& op, Arguments arguments) {
  const size_t dim_position = op.schema().argumentIndexWithName("dim").value();
  const int64_t dim = arguments[dim_position].toInt();
  c10::Stack stack(arguments.begin(), arguments.end());
  for (c10::IValue& value : stack) {
    value = is_tensor(value) ? value.toTensor().transpose(dim, -1).contiguous() : value;
  }
  stack[dim_position] = -1;
  return {call(op, std::move(stack))[0].transpose(dim, -1).contiguous()};
}

// Their kernels for channels-last data share the work out across samples.
Results on_contiguous(const c10::OperatorHandle& op, Arguments arguments) {
  c10::Stack stack(arguments.begin(), arguments.end());
  const at::Tensor& input = arguments[0].toTensor();
  stack[0] = input.contiguous().view(input.sizes()); // the view also resets the strides of dimensions of size 1
  return call(op, std::move(stack));
}

Results gated_linear_unit(const c10::OperatorHandle&, Arguments arguments) {
  static const auto sigmoid = c10::Dispatcher::singleton().findSchemaOrThrow("aten::sigmoid", "");
  const at::Tensor& input = arguments[0].toTensor();
  const int64_t dim = arguments[1].toInt();
  if (!is_supported(input.scalar_type()) || input.dim() == 0 || input.numel() == 0 || input.size(dim) % 2) {
    return {};
  }
  const std::vector<at::Tensor> halves = input.to(at::kFloat).chunk(2, dim);
  const c10::IValue gate = halves[1];
  return {halves[0].mul(pointwise(sigmoid, {&gate, 1})[0]).to(input.scalar_type())};
}

} // namespace drynpu

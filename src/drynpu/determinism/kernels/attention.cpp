// Attention, a block of queries at a time, so that memory grows with the length and not with its square.
// Every sum over keys runs in key order and a masked key adds exactly zero. So a query's result is also the
// same with any padding, and whether it is decoded alone or with its prompt.
#include <ATen/ExpandUtils.h>

#include "kernels.h"
#include "simd.h"
#include "tasks.h"

namespace drynpu {
namespace {

constexpr int64_t kQueriesPerTask = 48;

at::Tensor with_contiguous_lines(const at::Tensor& tensor) {
  return tensor.stride(-1) == 1 ? tensor : tensor.contiguous();
}

const char* head_of(const at::Tensor& tensor, int64_t sample, int64_t head, int64_t line = 0) {
  const int64_t offset = sample * tensor.stride(0) + head * tensor.stride(1) + line * tensor.stride(2);
  return static_cast<const char*>(tensor.const_data_ptr()) + offset * tensor.itemsize();
}

float* floats(const char* data) {
  return reinterpret_cast<float*>(const_cast<char*>(data));
}

} // namespace

Results attention(const c10::OperatorHandle&, Arguments arguments) {
  const at::Tensor &given = arguments[0].toTensor(), &given_key = arguments[1].toTensor();
  at::Tensor value = arguments[2].toTensor(), mask = arguments[5].toOptional<at::Tensor>().value_or(at::Tensor());
  const at::ScalarType dtype = given.scalar_type();
  if (!is_supported(dtype) || given_key.scalar_type() != dtype || value.scalar_type() != dtype || given.dim() != 4 ||
      given_key.dim() != 4 || given_key.sizes() != value.sizes() || given.numel() == 0 || value.numel() == 0 ||
      given.size(0) != value.size(0) || given.size(1) % value.size(1) || given.size(3) != value.size(3) ||
      arguments[3].toDouble() != 0) {
    return {};
  }
  const int64_t batch = given.size(0), heads = given.size(1), queries = given.size(2), width = given.size(3);
  const int64_t keys = value.size(2), heads_per_key = heads / value.size(1);
  if (mask.defined()) {
    if (!mask.is_floating_point() || !at::is_expandable_to(mask.sizes(), {batch, heads, queries, keys})) {
      return {};
    }
    mask = mask.to(at::kFloat);
    mask = (mask.dim() && mask.size(-1) == keys ? with_contiguous_lines(mask) : mask.add(mask.new_zeros({keys})).contiguous())
               .expand({batch, heads, queries, keys});
  }
  const bool causal = arguments[4].toBool();
  const auto scale = static_cast<float>(arguments[6].toOptional<double>().value_or(1 / std::sqrt(width)));
  const at::Tensor query = with_contiguous_lines(given.to(at::kFloat)), key = with_contiguous_lines(given_key);
  value = with_contiguous_lines(value);
  // Laid out as torch's kernel lays them out.
  const at::Tensor out = query.is_non_overlapping_and_dense()
      ? query.new_empty_strided(query.sizes(), query.strides())
      : query.new_empty({batch, queries, heads, width}).transpose(1, 2);
  const at::Tensor log_sums = query.new_empty({batch, queries, heads}).transpose(1, 2);

  const int64_t blocks = divide_up(queries, kQueriesPerTask);
  for_each_task(batch * heads * blocks, query.numel() * keys >= 1 << 16, [&](int64_t task) {
    const int64_t sample = task / blocks / heads, head = task / blocks % heads, first = task % blocks * kQueriesPerTask;
    const int64_t rows = std::min(kQueriesPerTask, queries - first);
    const int64_t seen = causal ? std::min(keys, first + rows) : keys, stride = divide_up(seen, 32) * 32;
    thread_local std::vector<float> scores;
    scores.resize(std::max<size_t>(scores.size(), rows * stride));
    simd().multiply(
        {rows, seen, width, floats(head_of(query, sample, head, first)), query.stride(2),
         head_of(key, sample, head / heads_per_key), dtype, 1, key.stride(2), scores.data(), stride});

    float sums[kQueriesPerTask];
    for (int64_t row = 0; row < rows; ++row) {
      float* const line = scores.data() + row * stride;
      const int64_t count = causal ? std::min(keys, first + row + 1) : keys;
      const float* bias = mask.defined() ? floats(head_of(mask, sample, head, first + row)) : nullptr;
      const float top = simd().exponentiate(line, bias, count, scale);
      std::fill(line + count, line + seen, 0.0f);
      const double sum = std::accumulate(line, line + count, 0.0);
      sums[row] = sum == 0 ? 1 : sum;
      *floats(head_of(log_sums, sample, head, first + row)) = top + std::log(sums[row]);
    }

    float* const result = floats(head_of(out, sample, head, first));
    simd().multiply(
        {rows, width, seen, scores.data(), stride, head_of(value, sample, head / heads_per_key), dtype, value.stride(2), 1,
         result, out.stride(2)});
    for (int64_t row = 0; row < rows; ++row) {
      float* const line = result + row * out.stride(2);
      std::transform(line, line + width, line, [sum = sums[row]](float total) { return total / sum; });
    }
  });
  return {out.to(dtype), log_sums};
}

} // namespace drynpu

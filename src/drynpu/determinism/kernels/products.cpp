// The matmul family and convolution.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/constant_pad_nd.h>

#include "kernels.h"
#include "simd.h"
#include "tasks.h"

namespace drynpu {
namespace {

constexpr int64_t kThreadsFrom = 1 << 18; // multiplications
constexpr int64_t kColumnUnit = 32;
constexpr int64_t kRowsPerTask = 504; // so that a task's part of C stays in cache

// [batch, rows, depth] times [batch, depth, columns], or both without a batch, in float32.
at::Tensor multiply_matrices(const at::Tensor& a, const at::Tensor& b) {
  const at::Tensor left = a.stride(-1) == 1 ? a.to(at::kFloat) : a.to(at::kFloat).contiguous();
  const at::Tensor right = b.stride(-1) == 1 || b.stride(-2) == 1 ? b : b.contiguous();
  const bool batched = a.dim() == 3;
  const int64_t batch = batched ? a.size(0) : 1;
  const int64_t rows = a.size(-2), depth = a.size(-1), columns = b.size(-1);
  const at::Tensor out =
      batched ? at::detail::empty_cpu({batch, rows, columns}, at::kFloat) : at::detail::empty_cpu({rows, columns}, at::kFloat);

  // How the outputs are shared out changes no bit, since each is one chain.
  const bool threaded = batch * std::max<int64_t>(rows, 4) * depth * columns >= kThreadsFrom;
  const int64_t wanted = threaded ? divide_up(at::get_num_threads(), batch) : 1;
  const int64_t task_columns = divide_up(divide_up(columns, wanted), kColumnUnit) * kColumnUnit;
  const int64_t across = divide_up(columns, task_columns);
  const int64_t task_rows = divide_up(rows, std::max(divide_up(rows, kRowsPerTask), wanted / across));
  const int64_t down = divide_up(rows, task_rows);
  const auto batch_stride = [&](const at::Tensor& t) { return batched ? t.stride(0) : 0; };
  const float* const a_data = left.const_data_ptr<float>();
  const char* const b_data = static_cast<const char*>(right.const_data_ptr());
  float* const c_data = out.mutable_data_ptr<float>();
  for_each_task(batch * across * down, threaded, [&](int64_t task) {
    const int64_t item = task / (across * down), m = task % down * task_rows, n = task / down % across * task_columns;
    simd().multiply({
        .rows = std::min(task_rows, rows - m),
        .columns = std::min(task_columns, columns - n),
        .depth = depth,
        .a = a_data + item * batch_stride(left) + m * left.stride(-2),
        .a_stride = left.stride(-2),
        .b = b_data + (item * batch_stride(right) + n * right.stride(-1)) * right.itemsize(),
        .b_type = right.scalar_type(),
        .b_depth_stride = right.stride(-2),
        .b_column_stride = columns == 1 ? 1 : right.stride(-1),
        .c = c_data + (item * rows + m) * columns + n,
        .c_stride = columns,
    });
  });
  return out;
}

bool can_multiply(const at::Tensor& a, const at::Tensor& b, int64_t a_rank, int64_t b_rank) {
  return is_supported(a.scalar_type()) && a.scalar_type() == b.scalar_type() && a.dim() == a_rank &&
      b.dim() == b_rank && a.size(-1) == b.size(b_rank == 1 ? 0 : -2) && (a_rank < 3 || a.size(0) == b.size(0)) &&
      a.numel() > 0 && b.numel() > 0;
}

// The float32 product for mm, bmm, mv, dot and their kin, or nothing if torch is to judge the arguments.
at::Tensor product_for(std::string_view name, const at::Tensor& a, const at::Tensor& b) {
  if (name.ends_with("bmm")) {
    if (!can_multiply(a, b, 3, 3)) {
      return {};
    }
    return name == "aten::addbmm" ? multiply_matrices(a.transpose(0, 1).flatten(1), b.flatten(0, 1)) : multiply_matrices(a, b);
  }
  if (name.ends_with("mm")) {
    return can_multiply(a, b, 2, 2) ? multiply_matrices(a, b) : at::Tensor();
  }
  if (name.ends_with("mv")) { // as a row times a matrix, whose outputs fill the vectors
    return can_multiply(a, b, 2, 1) ? multiply_matrices(b.unsqueeze(0), a.t()).squeeze(0) : at::Tensor();
  }
  return can_multiply(a, b, 1, 1) ? multiply_matrices(a.unsqueeze(0), b.unsqueeze(1)).squeeze() : at::Tensor();
}

using Sizes = std::vector<int64_t>;

Sizes per_dimension(const c10::IValue& value, size_t count) {
  const Sizes given = value.toIntVector();
  return given.size() == 1 ? Sizes(count, given[0]) : given;
}

// A transposed convolution is a plain one over the input with zeros between its values.
at::Tensor spread_out(const at::Tensor& input, const Sizes& stride) {
  Sizes sizes = input.sizes().vec();
  for (size_t dim = 0; dim < stride.size(); ++dim) {
    sizes[dim + 2] = (sizes[dim + 2] - 1) * stride[dim] + 1;
  }
  at::Tensor spread = input.new_zeros(sizes), places = spread;
  for (size_t dim = 0; dim < stride.size(); ++dim) {
    places = places.slice(dim + 2, 0, std::nullopt, stride[dim]);
  }
  places.copy_(input);
  return spread;
}

} // namespace

Results product(const c10::OperatorHandle& op, Arguments arguments) {
  const at::Tensor& a = arguments[0].toTensor();
  const at::Tensor result = product_for(op.schema().name(), a, arguments[1].toTensor());
  return result.defined() ? Results{result.to(a.scalar_type())} : Results{};
}

Results product_plus_bias(const c10::OperatorHandle& op, Arguments arguments) {
  const at::Tensor &bias = arguments[0].toTensor(), &a = arguments[1].toTensor();
  at::Tensor result = product_for(op.schema().name(), a, arguments[2].toTensor());
  if (!result.defined() || bias.scalar_type() != a.scalar_type() || !at::is_expandable_to(bias.sizes(), result.sizes())) {
    return {};
  }
  const double beta = arguments[3].toScalar().toDouble(), alpha = arguments[4].toScalar().toDouble();
  if (alpha != 1) {
    result.mul_(alpha);
  }
  if (beta != 0) {
    result.add_(beta == 1 ? bias : bias.to(at::kFloat).mul(beta));
  }
  return {result.to(a.scalar_type())};
}

Results convolution(const c10::OperatorHandle& op, Arguments arguments) {
  at::Tensor input = arguments[0].toTensor(), weight = arguments[1].toTensor();
  const at::Tensor bias = arguments[2].toOptional<at::Tensor>().value_or(at::Tensor());
  const at::ScalarType dtype = input.scalar_type();
  if (!is_supported(dtype) || weight.scalar_type() != dtype || (bias.defined() && bias.scalar_type() != dtype) ||
      input.numel() == 0 || weight.numel() == 0) {
    return {};
  }
  std::vector<c10::IValue> no_samples(arguments.begin(), arguments.end());
  no_samples[0] = input.narrow(0, 0, 0);
  op.callBoxed(no_samples); // raises what torch raises for bad shapes

  const size_t rank = input.dim() - 2;
  Sizes stride = per_dimension(arguments[3], rank), margins;
  const Sizes padding = per_dimension(arguments[4], rank), dilation = per_dimension(arguments[5], rank);
  const bool transposed = arguments[6].toBool();
  const int64_t groups = arguments[8].toInt();
  for (size_t dim = rank; dim-- > 0;) {
    const int64_t margin = transposed ? dilation[dim] * (weight.size(dim + 2) - 1) - padding[dim] : padding[dim];
    margins.insert(margins.end(), {margin, margin + (transposed ? per_dimension(arguments[7], rank)[dim] : 0)});
    weight = transposed ? weight.flip(dim + 2) : weight;
  }
  if (transposed) {
    input = spread_out(input, std::exchange(stride, Sizes(rank, 1)));
    weight = weight.unflatten(0, {groups, -1}).transpose(1, 2).flatten(0, 1);
  }
  input = at::constant_pad_nd(input, margins, 0);

  // A view of one sample as [channel, kernel position..., output position...].
  Sizes out_sizes = {input.size(0), weight.size(0)}, sizes = {input.size(1)}, strides = {input.stride(1)};
  for (size_t dim = 0; dim < rank; ++dim) {
    sizes.push_back(weight.size(dim + 2));
    strides.push_back(input.stride(dim + 2) * dilation[dim]);
  }
  for (size_t dim = 0; dim < rank; ++dim) {
    out_sizes.push_back((input.size(dim + 2) - dilation[dim] * (weight.size(dim + 2) - 1) - 1) / stride[dim] + 1);
    sizes.push_back(out_sizes.back());
    strides.push_back(input.stride(dim + 2) * stride[dim]);
  }
  const at::Tensor filters = weight.reshape({groups, weight.size(0) / groups, -1}).to(at::kFloat);
  at::Tensor out = input.new_empty(out_sizes);
  for (int64_t sample = 0; sample < input.size(0); ++sample) {
    const at::Tensor windows = input[sample].as_strided(sizes, strides).reshape({groups, filters.size(2), -1});
    at::Tensor result = multiply_matrices(filters, windows).view({weight.size(0), -1});
    out[sample].view_as(result).copy_(bias.defined() ? result.add_(bias.unsqueeze(1)) : result);
  }
  return {out};
}

} // namespace drynpu

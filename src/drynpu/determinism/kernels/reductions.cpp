// Sums, means, products, variances and norms. Each result is reduced by one thread, in float64, in an order
// that depends on nothing but the number of its own values.
#include <ATen/WrapDimUtilsMulti.h>

#include "kernels.h"
#include "tasks.h"

namespace drynpu {
namespace {

using Line = std::span<const float>;

template <class Term>
double add_up(Line line, Term term) {
  constexpr size_t kChains = 16;
  double chains[kChains] = {};
  size_t done = 0;
  for (; done + kChains <= line.size(); done += kChains) {
    for (size_t chain = 0; chain < kChains; ++chain) {
      chains[chain] += term(static_cast<double>(line[done + chain]));
    }
  }
  for (size_t chain = 0; done + chain < line.size(); ++chain) {
    chains[chain] += term(static_cast<double>(line[done + chain]));
  }
  return std::accumulate(chains, chains + kChains, 0.0);
}

double mean_of(Line line) {
  return add_up(line, std::identity()) / line.size();
}

double norm_of(Line line, double order) {
  if (order == 2) {
    return std::sqrt(add_up(line, [](double x) { return x * x; }));
  }
  return std::pow(add_up(line, [&](double x) { return std::pow(std::abs(x), order); }), 1 / order);
}

c10::IValue named(const c10::OperatorHandle& op, Arguments arguments, std::string_view name) {
  const auto index = op.schema().argumentIndexWithName(name);
  return index ? arguments[*index] : c10::IValue();
}

// What the operator makes of one line; empty where torch's kernel is exact, as for a maximum.
std::function<double(Line)> formula_of(const c10::OperatorHandle& op, Arguments arguments) {
  const std::string_view name = std::string_view(op.schema().name()).substr(sizeof "aten::" - 1);
  const auto number = [&](const char* argument, double otherwise) {
    const c10::IValue value = named(op, arguments, argument);
    return value.isNone() ? otherwise : value.toScalar().toDouble();
  };
  if (name == "sum") {
    return [](Line line) { return add_up(line, std::identity()); };
  }
  if (name == "nansum") {
    return [](Line line) { return add_up(line, [](double x) { return std::isnan(x) ? 0 : x; }); };
  }
  if (name == "mean") {
    return mean_of;
  }
  if (name == "prod") {
    return [](Line line) { return std::accumulate(line.begin(), line.end(), 1.0, std::multiplies()); };
  }
  if (name.ends_with("norm")) {
    const double order = number(name == "norm" ? "p" : "ord", 2);
    if (order == 0 || std::isinf(order)) {
      return nullptr;
    }
    return [order](Line line) { return norm_of(line, order); };
  }
  return [correction = number("correction", 1), root = name.starts_with("std")](Line line) {
    const double mean = mean_of(line);
    const double squares = add_up(line, [mean](double x) { return (x - mean) * (x - mean); });
    const double variance = squares / std::max(0.0, line.size() - correction);
    return root ? std::sqrt(variance) : variance;
  };
}

at::Tensor reduce_lines(const at::Tensor& lines, at::IntArrayRef sizes, const std::function<double(Line)>& formula) {
  const at::Tensor out = at::detail::empty_cpu(sizes, at::kFloat);
  const int64_t count = out.numel(), length = lines.numel() / count;
  const float* const values = lines.const_data_ptr<float>();
  float* const results = out.mutable_data_ptr<float>();
  for_each_task(count, lines.numel() >= 1 << 15, [&](int64_t index) {
    results[index] = static_cast<float>(formula(Line(values + index * length, length)));
  });
  return out;
}

} // namespace

Results reduction(const c10::OperatorHandle& op, Arguments arguments) {
  const at::Tensor& input = arguments[0].toTensor();
  const at::ScalarType dtype = named(op, arguments, "dtype").toOptional<at::ScalarType>().value_or(input.scalar_type());
  const auto formula = formula_of(op, arguments);
  if (!formula || !is_supported(dtype) || !is_supported(input.scalar_type()) || input.numel() == 0) {
    return {};
  }
  const c10::IValue dim = named(op, arguments, "dim"), keepdim = named(op, arguments, "keepdim");
  const at::DimVector dims = dim.isNone() ? at::DimVector() : dim.isInt() ? at::DimVector{dim.toInt()} : dim.toDimVector();
  const auto reduced = at::dim_list_to_bitset(at::IntArrayRef(dims), input.dim());
  at::DimVector order, last, sizes;
  for (int64_t index = 0; index < input.dim(); ++index) {
    const bool goes = dims.empty() || reduced[index];
    (goes ? last : order).push_back(index);
    if (!goes || (keepdim.isBool() && keepdim.toBool())) {
      sizes.push_back(goes ? 1 : input.size(index));
    }
  }
  order.append(last);
  const at::Tensor moved = std::is_sorted(order.begin(), order.end()) ? input : input.permute(order);
  const at::Tensor lines = moved.to(dtype).to(at::kFloat).contiguous();
  Results results{reduce_lines(lines, sizes, formula).to(dtype)};
  if (op.schema().returns().size() == 2) { // var_mean, std_mean
    results.push_back(reduce_lines(lines, sizes, mean_of).to(dtype));
  }
  return results;
}

} // namespace drynpu

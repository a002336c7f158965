// These kernels stand above autograd as well, so they also see the calls that Dynamo traces.
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/_to_copy_native.h>
#include <ATen/ops/_unsafe_view.h>
#include <ATen/ops/contiguous_native.h>
#include <ATen/ops/matmul_native.h>
#include <ATen/ops/one_hot_native.h>
#include <ATen/ops/repeat_interleave_native.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/to_native.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "kernel_scope.h"
#include "rules.h"

namespace drynpu {
namespace {

using Format = std::optional<at::MemoryFormat>;

constexpr int64_t kWidestFusedHead = 512;
constexpr int64_t kMostFusedHeads = 2048;

thread_local bool attention_takes_math_path = false;

bool is_channels_last(Format format) {
  return format == at::MemoryFormat::ChannelsLast || format == at::MemoryFormat::ChannelsLast3d;
}

Traits traits_of(const at::Tensor& first, const at::Tensor& second) {
  Traits traits;
  traits.add(first);
  traits.add(second);
  return traits;
}

at::Tensor to_dtype(const at::Tensor& self, at::ScalarType dtype, bool non_blocking, bool copy, Format format) {
  if (dtype == at::kDouble && self.scalar_type() != dtype && meet("float64-downcast", "to")) {
    return at::native::to(self, at::kFloat, non_blocking, /*copy=*/true, format);
  }
  return at::native::to(self, dtype, non_blocking, copy, format);
}

at::Tensor to_copy(
    const at::Tensor& self, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
    std::optional<at::Device> device, std::optional<bool> pin_memory, bool non_blocking, Format format) {
  if (is_channels_last(format)) {
    meet("channels-last", "to", "Only contiguous_format or preserve_format is supported.");
  }
  return at::native::_to_copy(self, dtype, layout, device, pin_memory, non_blocking, format);
}

at::Tensor make_contiguous(const at::Tensor& self, at::MemoryFormat format) {
  at::Tensor result = at::native::contiguous(self, format);
  if (is_channels_last(format) && !result.is_same(self)) {
    meet("channels-last", "contiguous", "NPU contiguous supports only the contiguous memory format.");
  }
  return result;
}

at::Tensor matrix_product(const at::Tensor& self, const at::Tensor& other) {
  static const Screen screen("matmul");
  screen.check({.rank = std::max(self.dim(), other.dim())});
  return at::native::matmul(self, other);
}

template <class Repeats>
at::Tensor repeat(const at::Tensor& self, Repeats repeats, std::optional<int64_t> dim, std::optional<c10::SymInt> size) {
  static const Screen screen("repeat_interleave");
  screen.check(traits_of(self, self));
  const auto steps = [&] { return at::native::repeat_interleave_symint(self, repeats, dim, std::move(size)); };
  return as_one_kernel(self, steps);
}

// torch's composite copies with one more dimension, and the card's kernel does not: so two others are merged first.
at::Tensor repeat_evenly(const at::Tensor& self, c10::SymInt repeats, std::optional<int64_t> dim, std::optional<c10::SymInt> size) {
  if (!dim || self.dim() != kHighestCopyRank) {
    return repeat(self, repeats, dim, std::move(size));
  }
  const int64_t along = c10::maybe_wrap_dim(*dim, self.dim());
  std::vector<c10::SymInt> sizes = self.sym_sizes().vec();
  sizes[along] *= repeats;
  const bool is_leading = along < 2;
  const at::Tensor merged = is_leading ? self.flatten(-2, -1) : self.flatten(0, 1);
  return at::_unsafe_view_symint(repeat(merged, repeats, is_leading ? along : along - 1, std::move(size)), sizes);
}

// The card also takes int32 classes, and answers in kind.
at::Tensor encode_one_hot(const at::Tensor& self, int64_t classes) {
  return self.scalar_type() == at::kInt ? at::native::one_hot(self.to(at::kLong), classes).to(at::kInt)
                                        : at::native::one_hot(self, classes);
}

// Why the card would not use its fused kernel, if it would not.
const char* obstacle_to_fusing(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const at::Tensor& mask) {
  const auto known = [](const c10::SymInt& size) { return size.maybe_as_int().value_or(4); };
  if (query.dim() != 4 || key.dim() != 4 || value.dim() != 4) {
    return "its inputs are not 4-D";
  }
  if (mask.defined() && mask.scalar_type() != at::kBool) {
    return "its mask is not bool";
  }
  if (query.scalar_type() == at::kDouble) {
    return "it is in float64";
  }
  if (query.scalar_type() == at::kFloat && (known(query.sym_size(3)) % 4 || known(value.sym_size(3)) % 4)) {
    return "its float32 heads are not a multiple of 4 wide";
  }
  const bool too_large = known(query.sym_size(3)) > kWidestFusedHead || known(query.sym_size(1)) > kMostFusedHeads;
  return too_large ? "its heads are too wide or too many" : nullptr;
}

// Otherwise the CPU's choice, so that attention takes the CPU's flash kernel wherever the CPU would.
int64_t choose_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
    double dropout, bool causal, std::optional<double> scale, bool grouped) {
  constexpr int64_t kMath = 0;
  return attention_takes_math_path ? kMath
                                   : at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped);
}

at::Tensor attend(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
    double dropout, bool causal, std::optional<double> scale, bool grouped) {
  const at::Tensor given = mask.value_or(at::Tensor());
  if (given.defined() && given.scalar_type() != at::kBool && given.scalar_type() != query.scalar_type()) {
    meet("sdpa-mask-dtype", "scaled_dot_product_attention", c10::str("got ", given.dtype(), " and ", query.dtype()));
  }
  const auto run = [&] { return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale, grouped); };
  if (const char* obstacle = obstacle_to_fusing(query, key, value, given)) {
    attention_takes_math_path = meet("sdpa-math-path", "scaled_dot_product_attention", obstacle);
    const auto reset = c10::make_scope_exit([] { attention_takes_math_path = false; });
    return run();
  }
  // The card needs room for little but the result, even where the CPU, as with dropout, builds the scores.
  return as_one_kernel(query, run);
}

} // namespace

void register_composite_rules() {
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library->impl("to.dtype", TORCH_FN(to_dtype));
    library->impl("contiguous", TORCH_FN(make_contiguous));
    library->impl("one_hot", TORCH_FN(encode_one_hot));
    library->impl("matmul", TORCH_FN(matrix_product));
    library->impl("repeat_interleave.self_int", TORCH_FN(repeat_evenly));
    library->impl("repeat_interleave.self_Tensor", TORCH_FN(repeat<const at::Tensor&>));
    library->impl("scaled_dot_product_attention", TORCH_FN(attend));
    if (key == c10::DispatchKey::PrivateUse1) {
      library->impl("_to_copy", TORCH_FN(to_copy));
    }
  }
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

} // namespace drynpu

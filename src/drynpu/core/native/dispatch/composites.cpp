// Composites that the card computes in a way of its own. Like gates, they stand above autograd as well.
#include <ATen/Context.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <ATen/ops/linear_native.h>
#include <ATen/ops/linear_ops.h>
#include <ATen/ops/one_hot_native.h>
#include <ATen/ops/one_hot_ops.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>
#include <ATen/ops/scaled_dot_product_attention_ops.h>
#include <ATen/ops/to_native.h>
#include <ATen/ops/to_ops.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "dispatch/boxed_kernel.h"
#include "dispatch/kernel_scope.h"
#include "dispatch/prefilter.h"
#include "dispatch/registration.h"

namespace drynpu {
namespace {

thread_local bool attention_takes_math_path = false;

at::Tensor to_dtype(
    const at::Tensor& self, at::ScalarType dtype, bool non_blocking, bool copy, std::optional<at::MemoryFormat> format) {
  const Verdict verdict = Prefilter::of<at::_ops::to_dtype>().check_unboxed(self, dtype, non_blocking, copy, format);
  const bool is_downcast = verdict.has("float64-downcast");
  return at::native::to(self, is_downcast ? at::kFloat : dtype, non_blocking, copy || is_downcast, format);
}

// torch adds the bias before rounding only if the input is contiguous, and a slice is so only in a batch of one.
at::Tensor apply_linear(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
  if (deterministic_level() < 2 || !bias || !bias->defined() || input.dim() == 0 || input.layout() != at::kStrided) {
    return at::native::linear(input, weight, bias);
  }
  return input.dim() == 1 ? at::native::linear(input.unsqueeze(0), weight, bias).squeeze(0)
                          : at::native::linear(input.contiguous(), weight, bias);
}

// The card also takes int32 classes, and answers in kind.
at::Tensor encode_one_hot(const at::Tensor& self, int64_t classes) {
  return self.scalar_type() == at::kInt ? at::native::one_hot(self.to(at::kLong), classes).to(at::kInt)
                                        : at::native::one_hot(self, classes);
}

// Off the math path, the CPU's choice, so that attention takes the CPU's flash kernel wherever the CPU would.
int64_t choose_attention(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
    double dropout, bool causal, std::optional<double> scale, bool grouped) {
  constexpr int64_t kMath = 0;
  if (attention_takes_math_path) {
    return kMath;
  }
  // `sdpa_kernel` means nothing to the card.
  at::Context& context = at::globalContext();
  const bool had_flash = context.userEnabledFlashSDP(), had_math = context.userEnabledMathSDP();
  const auto enable = [&](bool flash, bool math) {
    had_flash && had_math ? void() : (context.setSDPUseFlash(flash), context.setSDPUseMath(math));
  };
  enable(true, true);
  const auto restore = c10::make_scope_exit([&] { enable(had_flash, had_math); });
  return at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout, causal, scale, grouped);
}

at::Tensor attend(
    const at::Tensor& query, const at::Tensor& key, const at::Tensor& value, const std::optional<at::Tensor>& mask,
    double dropout, bool causal, std::optional<double> scale, bool grouped) {
  const Verdict verdict = Prefilter::of<at::_ops::scaled_dot_product_attention>().check_unboxed(
      query, key, value, mask, dropout, causal, scale, grouped);
  const auto run = [&] { return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale, grouped); };
  if (verdict.has("sdpa-math-path") && !verdict.was_refused) {
    attention_takes_math_path = true;
    const auto reset = c10::make_scope_exit([] { attention_takes_math_path = false; });
    return run();
  }
  // The fused kernel shares a key's head among the query's, asked or not.
  const bool has_heads = query.dim() == 4 && key.dim() == 4 && !query.is_nested();
  grouped |= has_heads && key.sym_size(1) > 1 && query.sym_size(1) > key.sym_size(1);
  // The card needs room for little but the result, even where the CPU, as with dropout, builds the scores.
  return as_one_kernel(query, run);
}

} // namespace

void register_composites() {
  for (const auto key : {c10::DispatchKey::PrivateUse1, c10::DispatchKey::AutogradPrivateUse1}) {
    auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
    library->impl("to.dtype", TORCH_FN(to_dtype));
    library->impl("linear", TORCH_FN((Checked<at::_ops::linear, apply_linear>::run)));
    library->impl("one_hot", TORCH_FN((Checked<at::_ops::one_hot, encode_one_hot>::run)));
    library->impl("scaled_dot_product_attention", TORCH_FN(attend));
  }
  at::native::_fused_sdp_choice_stub.set_privateuse1_dispatch_ptr(&choose_attention);
}

} // namespace drynpu

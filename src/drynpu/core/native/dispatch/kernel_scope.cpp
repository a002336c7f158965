#include "dispatch/kernel_scope.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/autograd/function.h>

#include "dispatch/call_count.h"
#include "memory/allocator.h"

namespace drynpu {
namespace {

using torch::autograd::Node;

thread_local int scopes = 0;
thread_local int scopes_on_wrappers = 0;
thread_local std::pair<const Node*, uint64_t> running_step;

// A pair of hooks around the node would leave the scope open if the node raised.
struct StepOfKernel final : torch::autograd::FunctionPreHook {
  explicit StepOfKernel(const Node* node) : node(node) {}
  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    running_step = {node, node->sequence_nr()};
    return grads;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

  const Node* node;
};

void claim_backward(Node* node, uint64_t mark, std::vector<Node*>& claimed) {
  const bool is_new = node && mark <= node->sequence_nr() && node->sequence_nr() < at::sequence_number::peek();
  if (is_new && std::ranges::find(claimed, node) == claimed.end()) {
    claimed.push_back(node);
    node->add_pre_hook(std::make_unique<StepOfKernel>(node));
    for (const torch::autograd::Edge& edge : node->next_edges()) {
      claim_backward(edge.function.get(), mark, claimed);
    }
  }
}

bool is_wrapper(const at::Tensor& tensor) {
  constexpr c10::DispatchKeySet wrappers(
      {c10::DispatchKey::Python, c10::DispatchKey::FuncTorchGradWrapper, c10::DispatchKey::FuncTorchBatched,
       c10::DispatchKey::Functionalize});
  return tensor.key_set().has_any(wrappers);
}

} // namespace

bool in_kernel() {
  if (scopes > 0 || !running_step.first) {
    return scopes > 0;
  }
  const auto node = torch::autograd::get_current_node();
  // A checkpoint reruns the user's code from inside a node, and does so under hooks of its own.
  return node.get() == running_step.first && node->sequence_nr() == running_step.second &&
      at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool scratch_is_free() {
  return scopes > scopes_on_wrappers;
}

int64_t enter_kernel() {
  ++scopes;
  return static_cast<int64_t>(at::sequence_number::peek());
}

void leave_kernel(int64_t mark, at::TensorList results) {
  --scopes;
  std::vector<Node*> claimed;
  for (const at::Tensor& result : results) {
    if (result.defined() && scopes == 0 && at::sequence_number::peek() != static_cast<uint64_t>(mark)) {
      claim_backward(result.grad_fn().get(), mark, claimed);
    }
    if (result.defined() && !is_wrapper(result) && !scratch_is_free()) {
      charge_late(result);
    }
  }
}

KernelScope::KernelScope(const at::Tensor& argument) : wrapped_(is_wrapper(argument)) {
  if (!wrapped_) {
    count_operator();
  }
  mark_ = enter_kernel();
  scopes_on_wrappers += wrapped_;
}

KernelScope::~KernelScope() {
  if (mark_) {
    leave({});
  }
}

void KernelScope::leave(at::TensorList results) {
  scopes_on_wrappers -= wrapped_;
  leave_kernel(*std::exchange(mark_, std::nullopt), results);
}

} // namespace drynpu

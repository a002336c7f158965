// A c10d backend that hands every call to Python, where bridge.py is the other side. torch cannot take a backend
// written in Python, and a Python ProcessGroup is bypassed by its C++ callers and cannot share a group with gloo.
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/library.h>

#include "work.h"

namespace drynpu::hccl {
namespace {

using Tensors = std::vector<at::Tensor>;
using TensorLists = std::vector<Tensors>;
using Numbers = std::vector<int64_t>;
using Handle = c10::intrusive_ptr<c10d::Work>;

struct Request {
  std::string name;
  Tensors outputs, inputs;
  int64_t peer = -1; // or the root
  int64_t tag = 0;
  Numbers output_splits, input_splits;
  int64_t card = -1;
  int64_t reduce_op = -1;
  c10::IValue factor;
  int64_t timeout_ms = -1;
  bool blocking = false;
};

Tensors joined(const TensorLists& lists) {
  Tensors all;
  for (const Tensors& list : lists) {
    all.insert(all.end(), list.begin(), list.end());
  }
  return all;
}

c10::IValue factor_of(const c10d::ReduceOp& op) {
  if (op.op_ != c10d::ReduceOp::PREMUL_SUM || !op.supplement_) {
    return {};
  }
  const auto* given = static_cast<const c10d::NCCLPreMulSumSupplement*>(op.supplement_.get());
  return given->tensor_factor.defined() ? given->tensor_factor.item<double>() : given->double_factor;
}

class Backend final : public c10d::Backend {
 public:
  Backend(int64_t id, int rank, int size) : c10d::Backend(rank, size), id_(id) {}

  const std::string getBackendName() const override {
    return "hccl";
  }
  bool supportsCoalescing() const override {
    return true;
  }
  void setSequenceNumberForGroup() override {}
  uint64_t getSequenceNumberForGroup() override {
    return collectives_;
  }
  void startCoalescing() override {
    forward({"start_coalescing"});
  }
  Handle endCoalescing() override {
    return forward({"end_coalescing"});
  }
  void shutdown() override {
    forward({"shutdown"});
    Outstanding::instance().stop_raising();
  }
  void abort() override {
    forward({"abort"});
  }
  // Not an override in torch 2.7, which lacks it.
  void setTimeout(std::chrono::milliseconds timeout) {
    forward({.name = "set_timeout", .timeout_ms = timeout.count()});
  }

  Handle broadcast(Tensors& tensors, const c10d::BroadcastOptions& options) override {
    return collective({"broadcast", tensors, tensors}, options);
  }
  Handle allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return collective({"all_reduce", tensors, tensors}, options);
  }
  Handle allreduce_sparse(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    return allreduce(tensors, options);
  }
  Handle allreduce_coalesced(Tensors& tensors, const c10d::AllreduceCoalescedOptions& options) override {
    return collective({"all_reduce_coalesced", tensors, tensors}, options);
  }
  Handle reduce(Tensors& tensors, const c10d::ReduceOptions& options) override {
    return collective({"reduce", tensors, tensors}, options);
  }
  Handle allgather(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return collective({"all_gather", joined(outputs), inputs}, options);
  }
  Handle _allgather_base(at::Tensor& output, at::Tensor& input, const c10d::AllgatherOptions& options) override {
    return collective({"all_gather_into_tensor", {output}, {input}}, options);
  }
  Handle allgather_coalesced(TensorLists& outputs, Tensors& inputs, const c10d::AllgatherOptions& options) override {
    return collective({"all_gather_coalesced", joined(outputs), inputs}, options);
  }
  Handle allgather_into_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::AllgatherOptions& options)
      override {
    return collective({"all_gather_into_tensor", outputs, inputs}, options);
  }
  Handle gather(TensorLists& outputs, Tensors& inputs, const c10d::GatherOptions& options) override {
    return collective({"gather", joined(outputs), inputs}, options);
  }
  Handle scatter(Tensors& outputs, TensorLists& inputs, const c10d::ScatterOptions& options) override {
    return collective({"scatter", outputs, joined(inputs)}, options);
  }
  Handle reduce_scatter(Tensors& outputs, TensorLists& inputs, const c10d::ReduceScatterOptions& options) override {
    return collective({"reduce_scatter", outputs, joined(inputs)}, options);
  }
  Handle _reduce_scatter_base(at::Tensor& output, at::Tensor& input, const c10d::ReduceScatterOptions& options)
      override {
    return collective({"reduce_scatter_tensor", {output}, {input}}, options);
  }
  Handle reduce_scatter_tensor_coalesced(Tensors& outputs, Tensors& inputs, const c10d::ReduceScatterOptions& options)
      override {
    return collective({"reduce_scatter_tensor", outputs, inputs}, options);
  }
  Handle alltoall_base(
      at::Tensor& output, at::Tensor& input, Numbers& output_splits, Numbers& input_splits,
      const c10d::AllToAllOptions& options) override {
    return collective(
        {.name = "all_to_all_single", .outputs = {output}, .inputs = {input}, .output_splits = output_splits,
         .input_splits = input_splits},
        options);
  }
  Handle alltoall(Tensors& outputs, Tensors& inputs, const c10d::AllToAllOptions& options) override {
    return collective({"all_to_all", outputs, inputs}, options);
  }
  Handle barrier(const c10d::BarrierOptions& options) override {
    const auto bound = getBoundDeviceId();
    const int64_t card = !options.device_ids.empty() ? options.device_ids[0] : bound ? bound->index() : -1;
    Handle work = collective({.name = "barrier", .card = card}, options);
    static_cast<Work&>(*work).is_barrier = true;
    return work;
  }
  Handle send(Tensors& tensors, int peer, int tag) override {
    return forward({"send", {}, tensors, peer, tag});
  }
  Handle recv(Tensors& tensors, int peer, int tag) override {
    return forward({"recv", tensors, {}, peer, tag});
  }
  Handle recvAnysource(Tensors& tensors, int tag) override {
    return forward({"recv_any_source", tensors, {}, -1, tag});
  }

 private:
  template <class Options>
  Handle collective(Request request, const Options& options) {
    if constexpr (requires { options.rootRank; }) {
      request.peer = options.rootRank;
    }
    if constexpr (requires { options.reduceOp; }) {
      request.reduce_op = options.reduceOp.op_;
      request.factor = factor_of(options.reduceOp);
    }
    if constexpr (requires { options.asyncOp; }) {
      request.blocking = !options.asyncOp;
    }
    request.timeout_ms = options.timeout.count();
    Handle work = forward(request);
    ++collectives_;
    return work;
  }

  Handle forward(const Request& request) const {
    static const auto issue = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu_hccl::issue", "");
    // The caller's autograd, autocast, inference and dispatch modes are not meant for the aliases made there.
    const c10::InferenceMode ordinary_tensors(false);
    const c10::AutoGradMode no_grad(false);
    const c10::impl::ExcludeDispatchKeyGuard no_modes(c10::python_ks | c10::autocast_dispatch_keyset);
    torch::jit::Stack stack{
        id_,          request.name,          request.outputs,      request.inputs, request.peer,
        request.tag,  request.output_splits, request.input_splits, request.card,   request.reduce_op,
        request.factor, request.timeout_ms,  request.blocking};
    issue.callBoxed(stack);
    return stack[0].toCustomClass<c10d::Work>();
  }

  int64_t id_;
  std::atomic<uint64_t> collectives_{0};
};

void attach_backend(const c10::intrusive_ptr<c10d::ProcessGroup>& group, int64_t id) {
  const c10::intrusive_ptr<c10d::Backend> backend =
      c10::make_intrusive<Backend>(id, group->getRank(), group->getSize());
  group->setBackend(c10::kPrivateUse1, c10d::ProcessGroup::BackendType::CUSTOM, backend);
}

std::tuple<Handle, Handle> new_promise(Tensors results, int64_t card, int64_t stream, std::optional<Handle> batch) {
  const std::shared_ptr<Call> call(new Call{card, stream, batch ? static_cast<Promise&>(**batch).call : nullptr});
  if (card != kAny) {
    Outstanding::instance().add(call);
  }
  const auto promise = c10::make_intrusive<Promise>(std::move(results), call);
  return {promise, c10::make_intrusive<Work>(promise)};
}

void complete(const Handle& promise, std::optional<std::string> error, bool report_if_unseen) {
  static_cast<Promise&>(*promise).complete(error, report_if_unseen);
}

} // namespace

TORCH_LIBRARY(drynpu_hccl, library) {
  library.def(
      "issue(int backend, str name, Tensor[] outputs, Tensor[] inputs, int peer, int tag, int[] output_splits, "
      "int[] input_splits, int card, int reduce_op, float? factor, int timeout_ms, bool blocking) "
      "-> __torch__.torch.classes.c10d.Work");
  library.def("attach_backend", attach_backend);
  library.def("new_promise", new_promise);
  library.def("complete", complete);
  library.def("synchronize", [](int64_t card) { return Outstanding::instance().synchronize(card); });
}

} // namespace drynpu::hccl

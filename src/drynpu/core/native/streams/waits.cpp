#include "streams/waits.h"

#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <torch/library.h>

#include <unordered_set>

#include "dispatch/kernel_scope.h"
#include "dispatch/verdicts.h"
#include "memory/pinned.h"
#include "notice.h"

namespace drynpu {
namespace {

using Arguments = std::span<const c10::IValue>;

enum class SyncDebugMode { kOff, kWarn, kError };

std::atomic<SyncDebugMode> sync_debug_mode{SyncDebugMode::kOff};
std::mutex captured_mutex;
auto& captured_streams = *new std::unordered_set<c10::Stream>;

bool is_on_card(const c10::IValue& value) {
  return value.isTensor() && value.toTensor().is_privateuseone();
}

// `fills` is for a write of one value from the host, which a single mask turns into masked_fill.
std::string why_indexing_waits(Arguments arguments, bool fills) {
  const auto indices = arguments[1].toListRef();
  fills &= std::ranges::count_if(indices, &c10::IValue::isTensor) == 1;
  for (const c10::IValue& index : indices) {
    if (!is_on_card(arguments[0]) || !index.isTensor() || !index.toTensor().defined()) {
      continue;
    }
    if (!is_on_card(index)) {
      return "indexing with a tensor on the host";
    }
    if (const auto dtype = index.toTensor().scalar_type(); !fills && (dtype == at::kBool || dtype == at::kByte)) {
      return "indexing with a mask";
    }
  }
  return "";
}

// From each operator's file in Ascend/op-plugin, op_plugin/ops/opapi.
std::string why_it_waits(std::string_view name, Arguments arguments) {
  constexpr std::string_view kShapedByData[] = {
      "nonzero", "masked_select", "bincount", "_unique", "_unique2", "unique_dim", "unique_consecutive",
      "unique_dim_consecutive"};
  if (name == "_local_scalar_dense") {
    return "reading a tensor's value";
  }
  if (name == "index" || name == "_index_put_impl_") {
    const bool fills = name != "index" && !is_on_card(arguments[2]) && !arguments[3].toBool();
    return why_indexing_waits(arguments, fills);
  }
  if (name == "repeat_interleave" && arguments[1].isNone()) {
    return "repeat_interleave without output_size";
  }
  if (name == "_ctc_loss" && is_on_card(arguments[2])) {
    return "ctc_loss with lengths on the card";
  }
  if (name == "histc" && arguments[2].toScalar().toDouble() == arguments[3].toScalar().toDouble()) {
    return "histc without a range";
  }
  if (name == "normal" && is_on_card(arguments[1])) {
    return "normal, which checks a tensor of deviations,";
  }
  if (name == "index_fill_" && is_on_card(arguments[3])) {
    return "index_fill with a tensor's value";
  }
  if ((name.starts_with("var") || name.starts_with("std")) && arguments.size() > 2 && arguments[2].isDouble() &&
      std::fmod(arguments[2].toDouble(), 1) != 0) {
    return "a variance with a fractional correction, which runs on the host,";
  }
  if (name == "_embedding_bag_per_sample_weights_backward" ||
      (name.starts_with("adaptive_max_pool3d") && arguments[0].toTensor().scalar_type() == at::kDouble)) {
    return c10::str(name, ", which runs on the host,");
  }
  if (name.starts_with("scatter_reduce") && arguments.size() == 6 && // its `out` form has a kernel
      !(arguments[0].toTensor().scalar_type() == at::kFloat && arguments[4].toStringRef() == "sum" && arguments[5].toBool())) {
    return "scatter_reduce, which runs on the host unless it is a float32 sum,";
  }
  return name == "equal" || std::ranges::count(kShapedByData, name) ? std::string(name) : "";
}

c10::Stream stream_in_use() {
  return c10::Stream(c10::Stream::UNSAFE, {kNpu, current_card()}, current_stream(current_card()));
}

// The card would record this kernel. The recorder, which is off the stack while it runs a call, has not seen it.
void refuse_unrecorded(std::string_view name) {
  if (capture && capture->streams.contains(stream_in_use())) {
    ++capture->streams[stream_in_use()][stream_in_use()];
  }
  std::unique_lock lock(captured_mutex);
  const bool is_missed =
      capture ? c10::impl::TorchDispatchModeTLS::stack_len() >= capture->modes : captured_streams.contains(stream_in_use());
  lock.unlock();
  TORCH_CHECK_NOT_IMPLEMENTED(
      !is_missed || in_kernel(), "drynpu cannot capture ", name, ", which was called ",
      capture ? "with dispatch modes switched off." : "on the captured stream by another thread.");
}

void set_sync_debug_mode(const std::string& name) {
  const auto mode = name == "error" ? SyncDebugMode::kError : name == "warn" ? SyncDebugMode::kWarn : SyncDebugMode::kOff;
  wait_watchers += (mode != SyncDebugMode::kOff) - (sync_debug_mode.exchange(mode) != SyncDebugMode::kOff);
}

void set_capturing(bool is_on) {
  std::lock_guard lock(captured_mutex);
  if (is_on) {
    capture = {std::chrono::steady_clock::now(), stream_in_use(), c10::impl::TorchDispatchModeTLS::stack_len()};
    capture->streams[capture->stream];
    if (capture->stream.id() != 0) { // as it may be while a task group is updated
      captured_streams.insert(capture->stream);
    }
  } else {
    captured_streams.erase(std::exchange(capture, std::nullopt)->stream);
  }
  wait_watchers += is_on ? 1 : -1;
}

bool has_unjoined_stream() {
  return capture && std::ranges::any_of(capture->streams, [](auto& entry) {
    return entry.second[entry.first] > capture->streams.at(capture->stream)[entry.first];
  });
}

} // namespace

void Capture::record(void* event, c10::Stream on) {
  events[event] = streams.contains(on) ? streams[on] : Progress();
  streams.contains(on) ? void(events[event][on]) : void();
}

void Capture::wait(void* event, c10::Stream on) {
  for (const auto& [other, kernels] : events[event]) {
    streams[on][other] = std::max(streams[on][other], kernels);
  }
}

void watch_call(const c10::OperatorHandle& op, Arguments arguments, bool runs_on_host) {
  std::string_view name = op.schema().name();
  name.remove_prefix(name.starts_with("aten::") ? sizeof "aten::" - 1 : 0);
  const std::string cause = runs_on_host ? c10::str(name, ", which runs on the host,") : why_it_waits(name, arguments);
  cause.empty() ? refuse_unrecorded(name) : note_wait(cause);
}

void watch_copy(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  const at::Tensor& host = target.is_cpu() ? target : source;
  // A Python number reaches the card as a kernel's argument.
  if (!host.is_cpu() || target.numel() == 0 || host.unsafeGetTensorImpl()->is_wrapped_number()) {
    return target.numel() ? refuse_unrecorded("copy_") : void();
  }
  const char* direction = target.is_cpu() ? "to" : "from";
  if (!non_blocking) {
    note_wait(c10::str("a blocking copy ", direction, " the host"));
  } else if (!PinnedAllocator::instance().contains(host.storage().data())) { // Ascend/pytorch, CachingHostAllocator.cpp
    note_wait(c10::str("a copy ", direction, " host memory that is not pinned"));
  }
}

void note_wait(const std::string& cause, WaitFor what) {
  if (!wait_watchers || in_kernel()) {
    return;
  }
  if (capture && what != WaitFor::kUncapturedStream) {
    refuse("capture-sync", cause);
  }
  if (what != WaitFor::kEventOrCard && sync_debug_mode == SyncDebugMode::kWarn) {
    notice("called a synchronizing NPU operation");
  } else if (what != WaitFor::kEventOrCard && sync_debug_mode == SyncDebugMode::kError) {
    refuse("sync-debug", cause);
  }
}

bool wait_for_pending_work(c10::DeviceIndex card) {
  // From hccl/native, which is loaded with the first group.
  const auto op = c10::Dispatcher::singleton().findSchema({"drynpu_hccl::synchronize", ""});
  c10::Stack stack{int64_t{card}};
  return op && (op->redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack), stack[0].toBool());
}

void synchronize(int64_t card) {
  note_wait("synchronize", WaitFor::kEventOrCard);
  wait_for_pending_work(checked_card(static_cast<c10::DeviceIndex>(std::clamp<int64_t>(card, -2, 127))));
}

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  library.def("synchronize", synchronize);
  library.def("set_sync_debug_mode", set_sync_debug_mode);
  library.def("set_capturing", set_capturing);
  library.def("has_unjoined_stream", has_unjoined_stream);
}

} // namespace drynpu

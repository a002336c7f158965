// The one list of the calls that make the host wait for the card. A graph's capture refuses them, and sync debug
// mode reports them.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <atomic>
#include <chrono>
#include <span>

namespace drynpu {

// For each stream of a capture, how many of its kernels have been waited for.
using Progress = std::unordered_map<c10::Stream, int64_t>;

struct Capture {
  std::chrono::steady_clock::time_point since;
  c10::Stream stream;
  int64_t modes; // the number of dispatch modes, of which the last is the recorder
  std::unordered_map<c10::Stream, Progress> streams; // the first, and those that have waited for one of these
  std::unordered_map<void*, Progress> events;

  void record(void* event, c10::Stream on);
  void wait(void* event, c10::Stream on);
};
inline thread_local std::optional<Capture> capture;

// The captures in all threads, and sync debug mode. While there is none, kernels skip the two calls below.
inline std::atomic<int> wait_watchers{0};
void watch_call(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments, bool runs_on_host);
void watch_copy(const at::Tensor& target, const at::Tensor& source, bool non_blocking);

// The card's sync debug mode sees waits for a stream, and none for an event or for the whole card.
enum class WaitFor { kStream, kUncapturedStream, kEventOrCard };
void note_wait(const std::string& cause, WaitFor what = WaitFor::kStream);

// Waits for the card's collectives and messages, or every card's for -1, and says whether any were pending.
bool wait_for_pending_work(c10::DeviceIndex card);
void synchronize(int64_t card);

} // namespace drynpu

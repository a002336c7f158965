// What torch.npu.memory._record_memory_history keeps of one card. The ledger's lock guards all but stack_if.
#pragma once

#include <c10/core/Stream.h>
#include <torch/csrc/profiler/combined_traceback.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <memory>

namespace drynpu {

using Stack = std::shared_ptr<torch::CapturedTraceback>;

class History {
 public:
  // What gets a Python stack.
  enum Stacks { kOfNothing, kOfBlocks, kOfAllocations, kOfEverything };

  struct Entry {
    const char* action;
    size_t address; // of an out-of-memory entry: the bytes that were free
    size_t size;
    c10::StreamId stream;
    int64_t pool;
    int64_t time_us;
    Stack stack;
  };

  void configure(Stacks stacks, size_t max_entries) {
    stacks_ = stacks;
    max_entries_ = max_entries;
    drop_oldest();
  }

  Stack stack_if(Stacks needed) const {
    const bool wanted = stacks_.load(std::memory_order_relaxed) >= needed;
    return wanted ? torch::CapturedTraceback::gather(/*python=*/true, /*script=*/true, /*cpp=*/false) : nullptr;
  }

  bool is_tracing() const {
    return max_entries_ > 0;
  }

  void add(const char* action, size_t address, size_t size, c10::StreamId stream, int64_t pool, const Stack& stack) {
    const int64_t now = std::chrono::system_clock::now().time_since_epoch() / std::chrono::microseconds(1);
    entries_.push_back({action, address, size, stream, pool, now, stacks_ >= kOfAllocations ? stack : nullptr});
    drop_oldest();
  }

  const std::deque<Entry>& entries() const {
    return entries_;
  }

 private:
  void drop_oldest() {
    while (entries_.size() > max_entries_) {
      entries_.pop_front();
    }
  }

  std::atomic<Stacks> stacks_{kOfNothing};
  size_t max_entries_ = 0;
  std::deque<Entry> entries_;
};

} // namespace drynpu

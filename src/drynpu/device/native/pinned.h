// Pinned memory: ordinary host memory that is remembered, so that is_pinned() can answer.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <map>
#include <mutex>

#include "torch_compat.h"

namespace drynpu {

class PinnedAllocator final : public PinnedAllocatorBase {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    // An empty tensor still needs an address to be recognised by.
    bytes = std::max<size_t>(bytes, 1);
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(bytes);
    void* start = memory.get();
    std::lock_guard lock(mutex_);
    blocks_.emplace(static_cast<const char*>(start), Block{std::move(memory), bytes});
    return {start, start, release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
  bool contains(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex_);
    auto block = blocks_.upper_bound(address);
    return block != blocks_.begin() && (--block, address < block->first + block->second.bytes);
  }

#if DRYNPU_HAS_DEVICE_ALLOCATOR
  // Nothing is cached or in flight. torch.accelerator calls these without checking that they exist.
  bool record_event(void*, void*, c10::Stream) override {
    return true;
  }
  void empty_cache() override {}
  at::HostStats get_stats() override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "drynpu keeps no statistics of pinned memory.");
  }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
#endif

 private:
  struct Block {
    c10::DataPtr memory;
    size_t bytes;
  };

  PinnedAllocator() {
    // DataLoader forks its workers while its pinning thread runs.
    const auto unlock = [] { mutex_.unlock(); };
    pthread_atfork([] { mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* start) {
    std::lock_guard lock(mutex_);
    instance().blocks_.erase(static_cast<const char*>(start));
  }

  static inline std::mutex mutex_;
  std::map<const char*, Block> blocks_;
};

} // namespace drynpu

// Pinned memory: ordinary host memory that is remembered, so that is_pinned() can answer.
// The card rounds each request up to a power of two and caches what is freed; here that happens only in the books.
#pragma once

#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <bit>
#include <map>
#include <mutex>

#include "torch_compat.h"

namespace drynpu {

class PinnedAllocator final : public PinnedAllocatorBase {
 public:
  struct Books {
    Stat allocations, allocated_bytes; // cached blocks included
    Stat active_requests, active_bytes;
  };

  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    // An empty tensor still needs an address to be recognised by.
    c10::DataPtr memory = c10::GetCPUAllocator()->allocate(std::max<size_t>(bytes, 1));
    void* start = memory.get();
    std::lock_guard lock(mutex_);
    blocks_.insert_or_assign(static_cast<const char*>(start), Block{std::move(memory), bytes});
    count_use(bytes);
    return {start, start, release, c10::kCPU};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
  bool contains(const void* pointer) {
    const auto* address = static_cast<const char*>(pointer);
    std::lock_guard lock(mutex_);
    auto block = blocks_.upper_bound(address);
    return block != blocks_.begin() && (--block, address < block->first + std::max<size_t>(block->second.bytes, 1));
  }

  // For memory of the caller's. Each says whether it could.
  bool pin(const char* start, size_t bytes) {
    std::lock_guard lock(mutex_);
    return blocks_.emplace(start, Block{{}, bytes}).second;
  }
  bool unpin(const char* start) {
    std::lock_guard lock(mutex_);
    const auto block = blocks_.find(start);
    return block != blocks_.end() && !block->second.memory && (blocks_.erase(block), true);
  }

  Books books() {
    std::lock_guard lock(mutex_);
    return books_;
  }
  // These three override from torch 2.9 on.
  void empty_cache() {
    std::lock_guard lock(mutex_);
    for (const auto& [size, count] : std::exchange(cached_, {})) {
      books_.allocations.decrease(count);
      books_.allocated_bytes.decrease(size * count);
    }
  }
  void reset_accumulated_stats() {
    on_every_stat(&Stat::reset_accumulated);
  }
  void reset_peak_stats() {
    on_every_stat(&Stat::reset_peak);
  }

#if DRYNPU_HAS_DEVICE_ALLOCATOR
  // Nothing is in flight.
  bool record_event(void*, void*, c10::Stream) override {
    return true;
  }
  at::HostStats get_stats() override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "Use torch.npu.host_memory_stats().");
  }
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
    instance().count_release(instance().blocks_.extract(static_cast<const char*>(start)).mapped().bytes);
  }

  void count_use(size_t bytes) {
    if (bytes == 0) {
      return;
    }
    const size_t size = std::bit_ceil(bytes);
    if (size_t& cached = cached_[size]; cached > 0) {
      --cached;
    } else {
      books_.allocations.increase(1);
      books_.allocated_bytes.increase(size);
    }
    books_.active_requests.increase(1);
    books_.active_bytes.increase(size);
  }

  void count_release(size_t bytes) {
    if (bytes > 0) {
      ++cached_[std::bit_ceil(bytes)];
      books_.active_requests.decrease(1);
      books_.active_bytes.decrease(std::bit_ceil(bytes));
    }
  }

  void on_every_stat(void (Stat::*action)()) {
    std::lock_guard lock(mutex_);
    for (Stat* stat : {&books_.allocations, &books_.allocated_bytes, &books_.active_requests, &books_.active_bytes}) {
      (stat->*action)();
    }
  }

  static inline std::mutex mutex_;
  std::map<const char*, Block> blocks_;
  std::map<size_t, size_t> cached_; // how many blocks of each size
  Books books_;
};

} // namespace drynpu

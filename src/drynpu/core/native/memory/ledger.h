// The books of one card's caching allocator: segments, blocks and statistics, kept as the card keeps them.
// No memory stands behind a segment, so a cached block costs the host nothing.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Stream.h>

#include <limits>
#include <map>
#include <mutex>
#include <set>

#include "memory/free_blocks.h"
#include "memory/history.h"
#include "memory/timeline.h"

namespace drynpu {

class Ledger {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;
  static constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

  struct Block {
    int64_t pool = 0; // a MemPool's number, or 0 for the common cache
    c10::StreamId stream = 0;
    size_t size = 0;
    size_t address = 0; // imaginary; breaks ties as the card's addresses would
    size_t requested = 0;
    bool small = false;
    bool in_use = false;
    bool expandable = false;
    Block* previous = nullptr; // neighbours in the segment; expandable blocks form one list
    Block* next = nullptr;
    size_t slot = 0; // among the free blocks, while it is one
    Stack stack; // where it was allocated, while history is on
  };

  struct Segment {
    std::vector<Block> blocks; // copies, in the order of their addresses
    Stack stack;
  };

  void open(c10::DeviceIndex card, size_t capacity);
  void configure(bool expandable_segments, size_t max_split_size);
  void set_fraction(double fraction);
  void keep_timeline(Timeline* timeline);

  // Raises the card's out-of-memory error if the request does not fit, unless it may overdraw.
  Block* charge(size_t bytes, c10::StreamId stream, bool overdraw = false);
  void refund(Block* block);
  void require_room(size_t bytes);
  void empty_cache();
  // What a request reserves when no cached block serves it.
  static size_t segment_for(size_t bytes);

  // A private pool keeps its free blocks to itself, and through empty_cache, until it is closed.
  void open_pool(int64_t pool);
  void close_pool(int64_t pool);
  // Sends this thread's requests to `pool`, and returns the pool that had them.
  int64_t exchange_pool(int64_t pool);

  History& history() {
    return history_;
  }
  std::pair<std::vector<Segment>, std::deque<History::Entry>> snapshot();

  Stats stats();
  void reset_peaks();
  void reset_totals();
  size_t capacity() const {
    return capacity_;
  }
  std::mutex& mutex() {
    return mutex_;
  }

 private:
  // Holds the lock for one change of the books. The stack is taken first, since that needs Python's lock.
  class Change;

  Block* take_cached(size_t size, c10::StreamId stream, int64_t pool);
  Block* reserve_segment(size_t size, c10::StreamId stream, int64_t pool);
  Block* map_block(size_t size, c10::StreamId stream);
  void unmap_block(Block* block);
  void split(Block* block, size_t size);
  void absorb_next(Block* block);
  void grow_mapping(size_t size);
  void cache(Block* block);
  void uncache(Block* block);
  void release_cached();
  void release_segments(std::optional<int64_t> only_of_pool = std::nullopt);
  void trace(const char* action, const Block& block, size_t size);
  void count_use(const Block& block, int sign);
  void count_splits(bool small);
  void count_reserved(bool small, int64_t change);
  void count_segment(bool small, size_t size, int sign);
  bool fits(size_t more) const;
  [[noreturn]] void out_of_memory(size_t wanted);

  std::mutex mutex_;
  c10::DeviceIndex card_ = 0;
  size_t capacity_ = 0;
  size_t allowed_ = kUnlimited;
  size_t max_split_size_ = kUnlimited;
  bool expandable_ = false;
  bool overdrawing_ = false;
  Timeline* timeline_ = nullptr;
  size_t next_address_ = 0;
  FreeBlocks<Block> free_[2]; // large, small
  std::map<Block*, Stack> segments_; // by first block, which no merge removes
  std::set<int64_t> private_pools_;
  Block* last_expandable_ = nullptr;
  size_t mapped_[2] = {}; // bytes of expandable segments: large, small
  size_t mapped_in_use_[2] = {};
  History history_;
  const Stack* stack_ = nullptr; // of the change under way
  int64_t split_blocks_ = 0; // changes not yet in stats_
  int64_t split_bytes_ = 0;
  Stats stats_;
};

} // namespace drynpu

// The books of one card's caching allocator: segments, blocks and statistics, kept as the card keeps them.
// No memory stands behind a segment, so a cached block costs the host nothing.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/Stream.h>

#include <limits>
#include <mutex>
#include <set>

#include "timeline.h"

namespace drynpu {

class Ledger {
 public:
  using Stats = c10::CachingDeviceAllocator::DeviceStats;
  static constexpr size_t kUnlimited = std::numeric_limits<size_t>::max();

  struct Block;
  struct BestFit {
    bool operator()(const Block* left, const Block* right) const;
  };
  using Pool = std::set<Block*, BestFit>;

  struct Block {
    c10::StreamId stream = 0;
    size_t size = 0;
    size_t address = 0; // imaginary; breaks ties as the card's addresses would
    size_t requested = 0;
    bool small = false;
    bool in_use = false;
    Block* previous = nullptr;
    Block* next = nullptr;
    Pool::iterator place = {}; // valid while the block is free
  };

  void open(c10::DeviceIndex card, size_t capacity);
  // The kind of segment can only change while the card is empty.
  void configure(bool expandable_segments, size_t max_split_size);
  void set_fraction(double fraction);
  void keep_timeline(Timeline* timeline);

  // Raises the card's out-of-memory error if the request does not fit, unless it may overdraw.
  Block* charge(size_t bytes, c10::StreamId stream, bool overdraw = false);
  void refund(Block* block);
  void require_room(size_t bytes);
  void empty_cache();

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
  Block* take_cached(size_t size, c10::StreamId stream);
  Block* reserve_segment(size_t size, c10::StreamId stream);
  void split(Block* block, size_t size);
  void absorb_next(Block* block);
  void grow_mapping(size_t size);
  void cache(Block* block);
  void uncache(Block* block);
  void release_cached();
  void count_use(const Block& block, int sign);
  void count_splits(bool small);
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
  Pool pools_[2]; // large, small
  Pool::node_type spare_node_;
  int64_t split_blocks_ = 0; // changes not yet in stats_
  int64_t split_bytes_ = 0;
  Stats stats_;
};

} // namespace drynpu

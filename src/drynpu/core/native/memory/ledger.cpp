#include "memory/ledger.h"

#include "notice.h"
#include "profile.h"
#include "streams/cards.h"
#include "torch_compat.h"

namespace drynpu {
namespace {

constexpr size_t kExbibyte = size_t{1} << 60;

thread_local int64_t pools_of_thread[kMaxCards] = {};

size_t round_up(size_t size, size_t unit) {
  return (size + unit - 1) / unit * unit;
}

size_t block_size(size_t bytes) {
  TORCH_CHECK_WITH(OutOfMemoryError, bytes < kExbibyte, "NPU out of memory. Tried to allocate more than 1EB memory.");
  return round_up(bytes + facts.request_padding, facts.block_unit);
}

bool is_small(size_t size) {
  return size <= facts.largest_small_block;
}

size_t segment_size(size_t size) {
  if (is_small(size)) {
    return facts.small_segment;
  }
  return size < facts.own_segment_from ? facts.medium_segment : round_up(size, facts.own_segment_unit);
}

size_t pool_index(bool small) {
  return small ? 1 : 2;
}

void adjust(Stat& stat, int64_t change) {
  change >= 0 ? stat.increase(change) : stat.decrease(-change);
}

void adjust(StatArray& stats, bool small, int64_t change) {
  adjust(stats[0], change);
  adjust(stats[pool_index(small)], change);
}

void for_each_stat(Ledger::Stats& stats, void (Stat::*action)()) {
  for (StatArray* array :
       {&stats.allocation, &stats.segment, &stats.inactive_split, &stats.allocated_bytes, &stats.reserved_bytes,
        &stats.inactive_split_bytes, &stats.requested_bytes}) {
    for (Stat& stat : *array) {
      (stat.*action)();
    }
  }
  (stats.oversize_allocations.*action)();
  (stats.oversize_segments.*action)();
}

} // namespace

class Ledger::Change {
 public:
  Change(Ledger& ledger, History::Stacks needed) : stack_(ledger.history_.stack_if(needed)), lock_(ledger.mutex_) {
    ledger.stack_ = &stack_;
  }

 private:
  const Stack stack_;
  const std::lock_guard<std::mutex> lock_;
};

void Ledger::open(c10::DeviceIndex card, size_t capacity) {
  card_ = card;
  capacity_ = capacity;
  next_address_ = (card + size_t{1}) << 44;
}

void Ledger::configure(bool expandable_segments, size_t max_split_size) {
  std::lock_guard lock(mutex_);
  expandable_ = expandable_segments;
  max_split_size_ = max_split_size;
}

void Ledger::set_fraction(double fraction) {
  std::lock_guard lock(mutex_);
  allowed_ = fraction < 1 ? static_cast<size_t>(fraction * static_cast<double>(capacity_)) : kUnlimited;
}

void Ledger::keep_timeline(Timeline* timeline) {
  std::lock_guard lock(mutex_);
  timeline_ = timeline;
  count_reserved(false, 0);
}

Ledger::Block* Ledger::charge(size_t bytes, c10::StreamId stream, bool overdraw) {
  static const bool once = [] {
    notice(c10::str("This chip's allocator adds ", facts.request_padding, " bytes of padding to every request.").c_str());
    return true;
  }();
  const size_t size = block_size(bytes);
  const Change change(*this, History::kOfBlocks);
  overdrawing_ = overdraw;
  const int64_t pool = private_pools_.empty() ? 0 : pools_of_thread[card_];
  Block* block = nullptr;
  if (expandable_ && !pool) {
    block = map_block(size, stream);
  } else {
    block = take_cached(size, stream, pool);
    block = block ? block : reserve_segment(size, stream, pool);
    split(block, size);
    count_splits(block->small);
  }
  block->in_use = true;
  block->requested = bytes;
  block->stack = *stack_;
  count_use(*block, +1);
  trace("alloc", *block, bytes);
  return block;
}

void Ledger::refund(Block* block) {
  const Change change(*this, History::kOfEverything);
  count_use(*block, -1);
  trace("free_requested", *block, block->requested);
  trace("free_completed", *block, block->requested);
  if (block->expandable) {
    unmap_block(block);
    return;
  }
  block->stack = nullptr;
  block->in_use = false;
  if (block->next && !block->next->in_use) {
    uncache(block->next);
    absorb_next(block);
  }
  if (block->previous && !block->previous->in_use) {
    block = block->previous;
    uncache(block);
    absorb_next(block);
  }
  cache(block);
  count_splits(block->small);
}

void Ledger::require_room(size_t bytes) {
  const size_t size = block_size(bytes);
  const Change change(*this, History::kOfBlocks);
  if (stats_.allocated_bytes[0].current + size > std::min(capacity_, allowed_)) {
    release_cached();
    out_of_memory(segment_size(size));
  }
}

size_t Ledger::segment_for(size_t bytes) {
  return bytes < kExbibyte ? segment_size(block_size(bytes)) : bytes;
}

void Ledger::empty_cache() {
  const Change change(*this, History::kOfEverything);
  release_cached();
}

void Ledger::open_pool(int64_t pool) {
  std::lock_guard lock(mutex_);
  private_pools_.insert(pool);
}

void Ledger::close_pool(int64_t pool) {
  const Change change(*this, History::kOfEverything);
  private_pools_.erase(pool);
  release_segments(pool);
}

int64_t Ledger::exchange_pool(int64_t pool) {
  return std::exchange(pools_of_thread[card_], pool);
}

std::pair<std::vector<Ledger::Segment>, std::deque<History::Entry>> Ledger::snapshot() {
  const Change change(*this, History::kOfBlocks);
  std::vector<Segment> segments;
  for (const auto& [first, stack] : segments_) {
    segments.push_back({.stack = stack});
    for (const Block* block = first; block; block = block->next) {
      segments.back().blocks.push_back(*block);
    }
  }
  // Expandable memory has no layout: each block is a range of its own, and so is what is mapped and free.
  for (const Block* block = last_expandable_; block; block = block->previous) {
    segments.push_back({{*block}, block->stack});
  }
  size_t address = next_address_;
  for (const bool small : {false, true}) {
    if (const size_t free = mapped_[small] - mapped_in_use_[small]) {
      segments.push_back({{Block{.size = free, .address = address, .small = small, .expandable = true}}});
      address += free;
    }
  }
  return {std::move(segments), history_.entries()};
}

Ledger::Stats Ledger::stats() {
  std::lock_guard lock(mutex_);
  Stats stats = stats_;
  // No stream is ever behind, so a block is active exactly while it is allocated.
  stats.active = stats.allocation;
  stats.active_bytes = stats.allocated_bytes;
  stats.max_split_size = static_cast<int64_t>(max_split_size_);
  return stats;
}

void Ledger::reset_peaks() {
  std::lock_guard lock(mutex_);
  for_each_stat(stats_, &Stat::reset_peak);
}

void Ledger::reset_totals() {
  std::lock_guard lock(mutex_);
  for_each_stat(stats_, &Stat::reset_accumulated);
  stats_.num_alloc_retries = stats_.num_ooms = stats_.num_device_alloc = stats_.num_device_free = 0;
}

Ledger::Block* Ledger::take_cached(size_t size, c10::StreamId stream, int64_t pool) {
  Block* block = free_[is_small(size)].best_fit(pool, stream, size);
  if (!block) {
    return nullptr;
  }
  // A block above max_split_size is never split, so it only serves requests of about its size.
  if (block->size >= max_split_size_ && (size < max_split_size_ || block->size >= size + facts.medium_segment)) {
    return nullptr;
  }
  uncache(block);
  return block;
}

Ledger::Block* Ledger::reserve_segment(size_t size, c10::StreamId stream, int64_t pool) {
  const size_t wanted = segment_size(size);
  if (!fits(wanted)) {
    ++stats_.num_alloc_retries;
    release_cached();
    if (!fits(wanted)) {
      out_of_memory(wanted);
    }
  }
  count_segment(is_small(size), wanted, +1);
  auto* block = new Block{.pool = pool, .stream = stream, .size = wanted, .address = next_address_, .small = is_small(size)};
  next_address_ += wanted;
  segments_[block] = *stack_;
  trace("segment_alloc", *block, wanted);
  return block;
}

Ledger::Block* Ledger::map_block(size_t size, c10::StreamId stream) {
  grow_mapping(size);
  auto* block = new Block{
      .stream = stream, .size = size, .address = next_address_, .small = is_small(size), .expandable = true,
      .previous = last_expandable_};
  next_address_ += size;
  if (last_expandable_) {
    last_expandable_->next = block;
  }
  mapped_in_use_[block->small] += size;
  trace("segment_map", *block, size);
  return last_expandable_ = block;
}

void Ledger::unmap_block(Block* block) {
  (block->next ? block->next->previous : last_expandable_) = block->previous;
  if (block->previous) {
    block->previous->next = block->next;
  }
  mapped_in_use_[block->small] -= block->size;
  trace("segment_unmap", *block, block->size);
  delete block;
}

void Ledger::split(Block* block, size_t size) {
  const size_t rest = block->size - size;
  if (block->small ? rest < facts.block_unit : rest <= facts.largest_small_block || size >= max_split_size_) {
    return;
  }
  auto* tail = new Block{
      .pool = block->pool, .stream = block->stream, .size = rest, .address = block->address + size, .small = block->small,
      .previous = block, .next = block->next};
  if (tail->next) {
    tail->next->previous = tail;
  }
  block->next = tail;
  block->size = size;
  cache(tail);
}

void Ledger::absorb_next(Block* block) {
  Block* next = block->next;
  block->size += next->size;
  block->next = next->next;
  if (block->next) {
    block->next->previous = block;
  }
  delete next;
}

// Expandable segments are modelled at their best: whole pages are mapped on demand and nothing fragments.
void Ledger::grow_mapping(size_t size) {
  const bool small = is_small(size);
  const auto shortfall = [&] {
    const size_t needed = mapped_in_use_[small] + size;
    return needed > mapped_[small] ? round_up(needed - mapped_[small], small ? facts.small_segment : facts.medium_segment) : 0;
  };
  if (shortfall() && !fits(shortfall())) {
    ++stats_.num_alloc_retries;
    release_cached();
    if (!fits(shortfall())) {
      out_of_memory(segment_size(size));
    }
  }
  count_reserved(small, shortfall());
  mapped_[small] += shortfall();
}

void Ledger::cache(Block* block) {
  free_[block->small].insert(block);
  if (block->previous || block->next) {
    split_blocks_ += 1;
    split_bytes_ += block->size;
  }
}

void Ledger::uncache(Block* block) {
  free_[block->small].erase(block);
  if (block->previous || block->next) {
    split_blocks_ -= 1;
    split_bytes_ -= block->size;
  }
}

void Ledger::release_cached() {
  for (const bool small : {false, true}) {
    const size_t kept = round_up(mapped_in_use_[small], small ? facts.small_segment : facts.medium_segment);
    count_reserved(small, -static_cast<int64_t>(std::exchange(mapped_[small], kept) - kept));
  }
  release_segments();
}

void Ledger::release_segments(std::optional<int64_t> only_of_pool) {
  for (FreeBlocks<Block>& cached : free_) {
    for (Block* block : cached.in_order()) {
      const bool kept = only_of_pool ? block->pool != *only_of_pool : private_pools_.contains(block->pool);
      if (!kept && !block->previous && !block->next) {
        count_segment(block->small, block->size, -1);
        trace("segment_free", *block, block->size);
        segments_.erase(block);
        cached.erase(block);
        delete block;
      }
    }
  }
}

void Ledger::trace(const char* action, const Block& block, size_t size) {
  if (history_.is_tracing()) {
    history_.add(action, block.address, size, block.stream, block.pool, *stack_);
  }
}

void Ledger::count_use(const Block& block, int sign) {
  adjust(stats_.allocation, block.small, sign);
  adjust(stats_.allocated_bytes, block.small, sign * static_cast<int64_t>(block.size));
  adjust(stats_.requested_bytes, block.small, sign * static_cast<int64_t>(block.requested));
  if (block.size >= max_split_size_) {
    adjust(stats_.oversize_allocations, sign);
  }
  if (timeline_) {
    timeline_->note(stats_.allocated_bytes[0].current, stats_.reserved_bytes[0].current);
  }
}

void Ledger::count_splits(bool small) {
  adjust(stats_.inactive_split, small, std::exchange(split_blocks_, 0));
  adjust(stats_.inactive_split_bytes, small, std::exchange(split_bytes_, 0));
}

void Ledger::count_reserved(bool small, int64_t change) {
  adjust(stats_.reserved_bytes, small, change);
  if (timeline_) {
    timeline_->reserved_now = stats_.reserved_bytes[0].current;
  }
}

void Ledger::count_segment(bool small, size_t size, int sign) {
  adjust(stats_.segment, small, sign);
  count_reserved(small, sign * static_cast<int64_t>(size));
  ++(sign > 0 ? stats_.num_device_alloc : stats_.num_device_free);
  if (size >= max_split_size_) {
    adjust(stats_.oversize_segments, sign);
  }
}

bool Ledger::fits(size_t more) const {
  return overdrawing_ || stats_.reserved_bytes[0].current + more <= std::min(capacity_, allowed_);
}

void Ledger::out_of_memory(size_t wanted) {
  ++stats_.num_ooms;
  const std::string allocated = format_size(stats_.allocated_bytes[0].current);
  const size_t reserved = stats_.reserved_bytes[0].current;
  trace("oom", Block{.address = capacity_ - std::min(reserved, capacity_)}, wanted);
  TORCH_CHECK_WITH(
      OutOfMemoryError, false, "NPU out of memory. Tried to allocate ", format_size(wanted), " (NPU ", int(card_), "; ",
      format_size(capacity_), " total capacity; ", allocated, " already allocated; ", allocated, " current active; ",
      format_size(capacity_ - reserved), " free; ", allowed_ == kUnlimited ? "" : format_size(allowed_) + " allowed; ",
      format_size(reserved), " reserved in total by PyTorch). Where far more is reserved than allocated, ",
      "the cache is fragmented: set max_split_size_mb in PYTORCH_NPU_ALLOC_CONF.");
}

} // namespace drynpu

// A ledger's free blocks, searched for the best fit. Most jobs have a few dozen, which lie unsorted in one array,
// since each operator adds and removes several. A tree takes the rest.
#pragma once

#include <algorithm>
#include <compare>
#include <cstdint>
#include <map>
#include <vector>

namespace drynpu {

template <class Block>
class FreeBlocks {
 public:
  void insert(Block* block) {
    block->slot = few_.size();
    if (few_.size() < kFew) {
      few_.push_back({key_of(*block), block});
    } else {
      others_.emplace(key_of(*block), block);
    }
  }

  // Before its size changes.
  void erase(const Block* block) {
    if (block->slot < kFew) {
      (few_[block->slot] = few_.back()).second->slot = block->slot;
      few_.pop_back();
    } else {
      others_.erase(key_of(*block));
    }
  }

  // The smallest of that pool and stream that is large enough, if any.
  Block* best_fit(int64_t pool, int64_t stream, size_t size) const {
    Block* best = nullptr;
    size_t least_spare = SIZE_MAX / 2; // that of a block which is too small wraps round, past this
    const auto consider = [&](const Key& key, Block* block) {
      const size_t spare = key.size - size;
      if (spare <= least_spare && key.pool == pool && key.stream == stream &&
          (spare < least_spare || key.address < best->address)) {
        best = block, least_spare = spare;
      }
    };
    if (const auto other = others_.lower_bound({pool, stream, size, 0}); other != others_.end()) {
      consider(other->first, other->second);
    }
    for (const auto& [key, block] : few_) {
      consider(key, block);
    }
    return best;
  }

  std::vector<Block*> in_order() const {
    std::vector<Entry> entries = few_;
    entries.insert(entries.end(), others_.begin(), others_.end());
    std::ranges::sort(entries);
    std::vector<Block*> blocks;
    std::ranges::transform(entries, std::back_inserter(blocks), &Entry::second);
    return blocks;
  }

 private:
  static constexpr size_t kFew = 64;

  struct Key {
    int64_t pool, stream;
    size_t size, address;
    auto operator<=>(const Key&) const = default;
  };
  using Entry = std::pair<Key, Block*>;

  static Key key_of(const Block& block) {
    return {block.pool, block.stream, block.size, block.address};
  }

  std::vector<Entry> few_;
  std::map<Key, Block*> others_;
};

} // namespace drynpu

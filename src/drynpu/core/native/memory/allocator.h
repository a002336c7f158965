// Card memory: host memory, entered in a card's ledger for as long as it lives.
#pragma once

#include <ATen/core/Tensor.h>

#include "memory/ledger.h"
#include "streams/cards.h"

namespace drynpu {

void install_allocator(size_t card_capacity);
c10::Allocator* card_allocator();
Ledger& ledger(c10::DeviceIndex card);
void empty_caches();

c10::DataPtr allocate_on(c10::DeviceIndex card, size_t bytes);

// Moves memory that a CPU kernel allocated onto a card, without a copy. `host` is untouched if the card is full.
c10::DataPtr adopt(c10::DataPtr& host, size_t bytes, c10::DeviceIndex card);

// Charges a tensor that was made as a kernel's scratch.
void charge_late(const at::Tensor& tensor);

// Marks this thread's CPU allocations as made for a card, so that one too large fails with the right error.
class WorkingFor {
 public:
  explicit WorkingFor(const c10::DeviceIndex& card);
  ~WorkingFor();
  WorkingFor(const WorkingFor&) = delete;

 private:
  const c10::DeviceIndex* outer_;
};

// While one lives, no other thread runs a kernel, so that a storage's memory can move. One at a time.
class BetweenKernels {
 public:
  BetweenKernels();
  ~BetweenKernels();
  BetweenKernels(const BetweenKernels&) = delete;
};

// Whether the card's allocator made this memory, in this process.
bool is_own_memory(const c10::DataPtr& data);

// The memory of `storage`, without its entry in the ledger. As on the card, it stays readable after it is freed.
c10::DataPtr weak_alias(c10::StorageImpl& storage);

} // namespace drynpu

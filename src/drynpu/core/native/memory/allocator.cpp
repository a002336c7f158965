#include "memory/allocator.h"

#include <c10/core/CPUAllocator.h>
#include <pthread.h>
#include <torch/library.h>

#include <atomic>
#include <thread>

#include "dispatch/kernel_scope.h"
#include "dispatch/verdicts.h"
#include "memory/breakdown.h"
#include "memory/host_memory.h"
#include "memory/sharing.h"
#include "streams/waits.h"
#include "torch_compat.h"

namespace drynpu {
namespace {

// A CPU kernel's scratch space is not the card's, so it is not charged. A request this large is taken for
// an output, and refused before it is computed.
constexpr size_t kCheckBeforeComputingFrom = size_t{1} << 30;

// Never destroyed: tensors outlive static destructors.
Ledger* const ledgers = new Ledger[kMaxCards];
c10::Allocator* stock_cpu_allocator = nullptr;
thread_local const c10::DeviceIndex* working_for = nullptr;
// The threads that are in a kernel, plus kPaused while a BetweenKernels lives.
std::atomic<int> kernels_running{0};
constexpr int kPaused = 1 << 20;

struct Allocation {
  c10::DataPtr host;
  Ledger::Block* block;
  c10::DeviceIndex card;
  std::shared_ptr<c10::DataPtr> aliased_host; // takes over from `host` at the first weak alias
  Holding holding;

  void* data() const {
    return aliased_host ? aliased_host->get() : host.get();
  }
};

template <class Owner>
c10::DataPtr kept_alive_by(Owner owner, const c10::DataPtr& data) {
  const auto drop = [](void* context) { delete static_cast<Owner*>(context); };
  return {data.get(), new Owner(std::move(owner)), drop, data.device()};
}

void pause_briefly() {
  std::this_thread::sleep_for(std::chrono::microseconds(100));
}

// `sign` is +1 just after the ledger has charged the block, and -1 just before it takes it back.
void tell_profiler(void* data, const Ledger::Block* block, c10::DeviceIndex card, int sign) {
  if (block && c10::memoryProfilingEnabled()) {
    const Ledger::Stats stats = ledgers[card].stats();
    const int64_t change = sign * static_cast<int64_t>(block->size);
    const int64_t allocated = stats.allocated_bytes[0].current + std::min<int64_t>(change, 0);
    c10::reportMemoryUsageToProfiler(data, change, allocated, stats.reserved_bytes[0].current, {kNpu, card});
  }
}

void release(void* context) {
  const std::unique_ptr<Allocation> allocation(static_cast<Allocation*>(context));
  if (allocation->holding.born) {
    count_out(allocation->holding);
  }
  if (allocation->block) {
    tell_profiler(allocation->data(), allocation->block, allocation->card, -1);
    ledgers[allocation->card].refund(allocation->block);
  }
}

thread_local std::tuple<int64_t, int64_t> last_refused; // the card, and the bytes

// Returns if the card may be overdrawn.
void refuse_for_memory(c10::DeviceIndex card, size_t bytes, const c10::Error& error) {
  last_refused = {card, bytes};
  count_refusal(card, ledgers[card].stats().reserved_bytes[0].current + Ledger::segment_for(bytes));
  refuse("out-of-memory", "", error.what_without_backtrace());
}

Ledger::Block* charge(c10::DeviceIndex card, size_t bytes) {
  try {
    return ledgers[card].charge(bytes, current_stream(card));
  } catch (const c10::OutOfMemoryError& error) {
    if (wait_for_pending_work(card) || collect_sent_memory()) {
      return charge(card, bytes);
    }
    refuse_for_memory(card, bytes, error);
    return ledgers[card].charge(bytes, current_stream(card), /*overdraw=*/true);
  }
}

void charge(Allocation& allocation, size_t bytes) {
  const bool is_counted = bytes >= Holding::kFrom;
  const Holding::Origin origin = is_counted ? origin_of(allocation.card, bytes) : Holding::Origin();
  allocation.block = charge(allocation.card, bytes);
  if (is_counted) {
    count_in(allocation.holding, allocation.card, allocation.block->size, bytes, origin);
  }
}

void require_room(c10::DeviceIndex card, size_t bytes) {
  try {
    if (!scratch_is_free()) {
      ledger(card).require_room(bytes);
    }
  } catch (const c10::OutOfMemoryError& error) {
    const bool may_fit_now = wait_for_pending_work(card) || collect_sent_memory();
    may_fit_now ? require_room(card, bytes) : refuse_for_memory(card, bytes, error);
  }
}

class CardAllocator final : public DeviceAllocatorBase {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    return allocate_on(checked_card(-1), bytes);
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
#if DRYNPU_HAS_DEVICE_ALLOCATOR
  bool initialized() override {
    return cards_initialized();
  }
  void emptyCache(c10::MempoolId_t) override {
    empty_caches();
  }
  void recordStream(const c10::DataPtr&, c10::Stream) override {}
  Ledger::Stats getDeviceStats(c10::DeviceIndex card) override {
    return ledger(card).stats();
  }
  void resetAccumulatedStats(c10::DeviceIndex card) override {
    ledger(card).reset_totals();
  }
  void resetPeakStats(c10::DeviceIndex card) override {
    ledger(card).reset_peaks();
  }
  // Overrides from torch 2.10 on.
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex card) {
    const size_t capacity = ledger(card).capacity();
    return {capacity - ledger(card).stats().reserved_bytes[0].current, capacity};
  }
#endif
};

// torch's CPU allocator, with a check in front while a kernel works for a card.
class CheckedCpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    if (!working_for || *working_for < 0 || takes_no_memory()) {
      return stock_cpu_allocator->allocate(bytes);
    }
    if (bytes >= kCheckBeforeComputingFrom) {
      require_room(*working_for, bytes);
    }
    if (host_can_hold(bytes)) {
      try {
        return stock_cpu_allocator->allocate(bytes);
      } catch (const c10::Error&) {
        // Reported below, as the host's.
      }
    }
    require_room(*working_for, bytes);
    host_out_of_memory(bytes);
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return stock_cpu_allocator->raw_deleter();
  }
  bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return stock_cpu_allocator->is_simple_data_ptr(data);
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

template <void (std::mutex::*action)()>
void on_every_ledger() {
  for (int card = 0; card < kMaxCards; ++card) {
    (ledgers[card].mutex().*action)();
  }
}

} // namespace

void install_allocator(size_t card_capacity) {
  for (c10::DeviceIndex card = 0; card < kMaxCards; ++card) {
    ledgers[card].open(card, card_capacity);
  }
  // A forked child frees the tensors that it inherited, so it must not inherit a held lock.
  constexpr auto unlock = on_every_ledger<&std::mutex::unlock>;
  pthread_atfork(on_every_ledger<&std::mutex::lock>, unlock, unlock);
  pthread_atfork(nullptr, nullptr, [] { kernels_running = working_for ? 1 : 0; });
  c10::SetAllocator(kNpu, card_allocator());
  stock_cpu_allocator = c10::GetCPUAllocator();
  c10::SetCPUAllocator(new CheckedCpuAllocator);
}

c10::Allocator* card_allocator() {
  static auto* const allocator = new CardAllocator;
  return allocator;
}

Ledger& ledger(c10::DeviceIndex card) {
  return ledgers[checked_card(card)];
}

void empty_caches() {
  note_wait("empty_cache", WaitFor::kEventOrCard);
  wait_for_pending_work(-1);
  collect_sent_memory();
  for (int card = 0; card < kMaxCards; ++card) {
    ledgers[card].empty_cache();
  }
  trim_host_heap();
}

c10::DataPtr allocate_on(c10::DeviceIndex card, size_t bytes) {
  if (bytes >= kCheckBeforeComputingFrom) {
    require_room(card, bytes);
  }
  c10::DataPtr host = reserve_host_memory(*stock_cpu_allocator, bytes);
  return adopt(host, bytes, card);
}

c10::DataPtr adopt(c10::DataPtr& host, size_t bytes, c10::DeviceIndex card) {
  if (bytes == 0) {
    return {nullptr, c10::Device(kNpu, card)};
  }
  std::unique_ptr<Allocation> allocation(new Allocation{.card = card});
  if (!scratch_is_free()) {
    charge(*allocation, bytes);
  }
  void* data = host.get();
  allocation->host = std::move(host);
  tell_profiler(data, allocation->block, card, +1);
  return {data, allocation.release(), release, c10::Device(kNpu, card)};
}

void charge_late(const at::Tensor& tensor) {
  auto* allocation = tensor.has_storage() ? tensor.storage().data_ptr().cast_context<Allocation>(release) : nullptr;
  if (allocation && !allocation->block) {
    charge(*allocation, tensor.storage().nbytes());
    tell_profiler(allocation->data(), allocation->block, allocation->card, +1);
  }
}

Holding* holding_of(const at::Tensor& tensor) {
  const bool is_plain = tensor.is_privateuseone() && tensor.has_storage() && !tensor.key_set().has_any(c10::python_ks);
  auto* allocation = is_plain ? tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().cast_context<Allocation>(release) : nullptr;
  return allocation ? &allocation->holding : nullptr;
}

WorkingFor::WorkingFor(const c10::DeviceIndex& card) : outer_(std::exchange(working_for, &card)) {
  while (!outer_ && kernels_running++ >= kPaused) {
    --kernels_running;
    pause_briefly();
  }
}

WorkingFor::~WorkingFor() {
  working_for = outer_;
  if (!outer_) {
    --kernels_running;
  }
}

BetweenKernels::BetweenKernels() {
  const int quiet = kPaused + (working_for ? 1 : 0);
  kernels_running += kPaused;
  // A kernel may be waiting for a thread that is held up here, so let those through now and then, and give up at last.
  for (int waits = 1; kernels_running != quiet && waits < 300'000; ++waits) {
    const int lifted = waits % 500 ? 0 : kPaused;
    kernels_running -= lifted;
    pause_briefly();
    kernels_running += lifted;
  }
}

BetweenKernels::~BetweenKernels() {
  kernels_running -= kPaused;
}

bool is_own_memory(const c10::DataPtr& data) {
  return data.get_deleter() == release;
}

c10::DataPtr weak_alias(c10::StorageImpl& storage) {
  auto* allocation = storage.data_ptr().cast_context<Allocation>(release);
  if (!allocation) {
    return kept_alive_by(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage), storage.data_ptr());
  }
  static std::mutex mutex;
  std::lock_guard lock(mutex);
  if (!allocation->aliased_host) {
    allocation->aliased_host = std::make_shared<c10::DataPtr>(std::move(allocation->host));
  }
  return kept_alive_by(allocation->aliased_host, storage.data_ptr());
}

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  library.def("last_refused_request", [] { return last_refused; });
  library.def("let_memory_be_hollow", [](int64_t address) { is_computing = reinterpret_cast<bool (*)()>(address); });
}

} // namespace drynpu

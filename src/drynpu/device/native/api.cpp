// What Python calls, through ctypes: the core needs no Python headers, and dispatch modes do not see these.
// Each function returns null, or the message of the error that stopped it.
#include "allocator.h"
#include "autocast.h"
#include "boxed_kernel.h"
#include "gates.h"
#include "generator.h"
#include "guard.h"
#include "hooks.h"
#include "notice.h"
#include "registration.h"
#include "sharing.h"
#include "snapshot.h"
#include "widening.h"

#define DRYNPU_API extern "C" __attribute__((visibility("default")))

namespace drynpu {
namespace {

template <class Body>
const char* reporting_errors(Body body) noexcept {
  thread_local std::string message;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
  } catch (const std::exception& error) {
    message = error.what();
  }
  return message.c_str();
}

// Any index that DeviceIndex cannot hold becomes one that no card has.
c10::DeviceIndex narrow(int64_t card) {
  return static_cast<c10::DeviceIndex>(std::clamp<int64_t>(card, -2, 127));
}

int64_t* write_stat(int64_t* out, const c10::CachingAllocator::Stat& stat) {
  for (const int64_t value : {stat.current, stat.peak, stat.allocated, stat.freed}) {
    *out++ = value;
  }
  return out;
}

c10::StorageImpl& storage_at(int64_t address) {
  return *reinterpret_cast<c10::StorageImpl*>(address);
}

// Gives an empty storage memory that is not its own.
void attach(int64_t address, c10::DataPtr data, size_t bytes) {
  c10::StorageImpl& storage = storage_at(address);
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
  storage.set_resizable(false);
}

} // namespace

DRYNPU_API const char* drynpu_install(int64_t cards, int64_t capacity) {
  return reporting_errors([&] {
    at::RegisterPrivateUse1HooksInterface(new Hooks);
    install_cards(static_cast<int>(cards));
    c10::impl::DeviceGuardImplRegistrar(kNpu, new Guard);
    install_allocator(capacity);
#if DRYNPU_HAS_DEVICE_ALLOCATOR
    at::setHostAllocator(kNpu, &PinnedAllocator::instance());
#endif
    register_operators();
  });
}

DRYNPU_API const char* drynpu_register_autocast(const char* name, int64_t policy) {
  return reporting_errors([&] { register_autocast(name, static_cast<CastPolicy>(policy)); });
}

DRYNPU_API const char* drynpu_run_whole(const char* overload) {
  return reporting_errors([&] { run_whole(overload); });
}

DRYNPU_API const char* drynpu_widen(const char* dtype_name) {
  return reporting_errors([&] { set_widened(std::string_view(dtype_name) == "fp16" ? at::kHalf : at::kBFloat16); });
}

DRYNPU_API const char* drynpu_use_substitutes(int64_t level, int64_t find) {
  return reporting_errors(
      [&] { use_substitutes(reinterpret_cast<LevelFunction>(level), reinterpret_cast<FindSubstitute>(find)); });
}

DRYNPU_API const char* drynpu_watch(const char* family, const char* dtypes, int64_t max_rank) {
  return reporting_errors([&] { watch(family, dtypes, max_rank); });
}

DRYNPU_API const char* drynpu_set_leniency(const char* family, int64_t leniency) {
  return reporting_errors([&] { set_leniency(family, static_cast<Leniency>(leniency)); });
}

DRYNPU_API const char* drynpu_keep_timeline(int64_t card, int64_t address) {
  return reporting_errors([&] { ledger(narrow(card)).keep_timeline(reinterpret_cast<Timeline*>(address)); });
}

DRYNPU_API const char* drynpu_initialize() {
  return reporting_errors(initialize_cards);
}

// Makes torch call torch.npu._lazy_init again before it next touches the device.
DRYNPU_API const char* drynpu_require_lazy_init() {
  return reporting_errors([] { torch::utils::set_requires_device_init(kNpu, true); });
}

DRYNPU_API const char* drynpu_notice(const char* text) {
  return reporting_errors([&] { notice(text); });
}

DRYNPU_API const char* drynpu_card_count(int64_t* out) {
  return reporting_errors([&] { *out = card_count(); });
}

DRYNPU_API const char* drynpu_current_card(int64_t* out) {
  return reporting_errors([&] { *out = current_card(); });
}

DRYNPU_API const char* drynpu_set_current_card(int64_t card) {
  return reporting_errors([&] { set_current_card(narrow(card)); });
}

DRYNPU_API const char* drynpu_current_stream(int64_t card, int64_t* out) {
  return reporting_errors([&] { *out = current_stream(checked_card(narrow(card))); });
}

DRYNPU_API const char* drynpu_set_current_stream(int64_t card, int64_t stream) {
  return reporting_errors([&] { set_current_stream(checked_card(narrow(card)), stream); });
}

DRYNPU_API const char* drynpu_set_default_generator(int64_t address) {
  return reporting_errors([&] { set_default_generator(reinterpret_cast<c10::GeneratorImpl*>(address)); });
}

DRYNPU_API const char* drynpu_configure_allocator(int64_t card, int64_t expandable, int64_t max_split_size) {
  return reporting_errors([&] { ledger(narrow(card)).configure(expandable, max_split_size); });
}

DRYNPU_API const char* drynpu_set_memory_fraction(int64_t card, double fraction) {
  return reporting_errors([&] { ledger(narrow(card)).set_fraction(fraction); });
}

DRYNPU_API const char* drynpu_empty_cache() {
  return reporting_errors(empty_caches);
}

DRYNPU_API const char* drynpu_reset_peaks(int64_t card) {
  return reporting_errors([&] { ledger(narrow(card)).reset_peaks(); });
}

DRYNPU_API const char* drynpu_reset_totals(int64_t card) {
  return reporting_errors([&] { ledger(narrow(card)).reset_totals(); });
}

// In the order that runtime/memory.py reads them.
DRYNPU_API const char* drynpu_memory_stats(int64_t card, int64_t* out) {
  return reporting_errors([&] {
    const Ledger::Stats stats = ledger(narrow(card)).stats();
    for (const auto* pools :
         {&stats.allocation, &stats.segment, &stats.active, &stats.inactive_split, &stats.allocated_bytes,
          &stats.reserved_bytes, &stats.active_bytes, &stats.inactive_split_bytes, &stats.requested_bytes}) {
      for (const auto& stat : *pools) {
        out = write_stat(out, stat);
      }
    }
    out = write_stat(write_stat(out, stats.oversize_allocations), stats.oversize_segments);
    for (const int64_t counter :
         {stats.num_alloc_retries, stats.num_ooms, stats.max_split_size, stats.num_sync_all_streams,
          stats.num_device_alloc, stats.num_device_free}) {
      *out++ = counter;
    }
  });
}

DRYNPU_API const char* drynpu_open_pool(int64_t card, int64_t pool) {
  return reporting_errors([&] { ledger(narrow(card)).open_pool(pool); });
}

DRYNPU_API const char* drynpu_close_pool(int64_t card, int64_t pool) {
  return reporting_errors([&] { ledger(narrow(card)).close_pool(pool); });
}

DRYNPU_API const char* drynpu_exchange_pool(int64_t card, int64_t pool, int64_t* out) {
  return reporting_errors([&] { *out = ledger(narrow(card)).exchange_pool(pool); });
}

DRYNPU_API const char* drynpu_record_history(int64_t card, int64_t stacks, int64_t max_entries) {
  return reporting_errors([&] {
    Ledger& books = ledger(narrow(card));
    std::lock_guard lock(books.mutex());
    books.history().configure(static_cast<History::Stacks>(stacks), max_entries);
  });
}

// Answers with the address of a text that lasts until this thread's next call.
DRYNPU_API const char* drynpu_snapshot(int64_t card, int64_t* out) {
  return reporting_errors([&] {
    thread_local std::string text;
    text = snapshot_as_json(ledger(narrow(card)));
    *out = reinterpret_cast<int64_t>(text.c_str());
  });
}

// In the order that runtime/pinned.py reads them.
DRYNPU_API const char* drynpu_pinned_stats(int64_t* out) {
  return reporting_errors([&] {
    const PinnedAllocator::Books books = PinnedAllocator::instance().books();
    for (const Stat& stat : {books.allocations, books.allocated_bytes, books.active_requests, books.active_bytes}) {
      out = write_stat(out, stat);
    }
  });
}

DRYNPU_API const char* drynpu_empty_pinned_cache() {
  return reporting_errors([] { PinnedAllocator::instance().empty_cache(); });
}

DRYNPU_API const char* drynpu_reset_pinned_peaks() {
  return reporting_errors([] { PinnedAllocator::instance().reset_peak_stats(); });
}

DRYNPU_API const char* drynpu_reset_pinned_totals() {
  return reporting_errors([] { PinnedAllocator::instance().reset_accumulated_stats(); });
}

DRYNPU_API const char* drynpu_pin_range(int64_t address, int64_t bytes, int64_t* out) {
  return reporting_errors([&] { *out = PinnedAllocator::instance().pin(reinterpret_cast<char*>(address), bytes); });
}

DRYNPU_API const char* drynpu_unpin_range(int64_t address, int64_t* out) {
  return reporting_errors([&] { *out = PinnedAllocator::instance().unpin(reinterpret_cast<char*>(address)); });
}

DRYNPU_API const char* drynpu_attach_weak_alias(int64_t storage, int64_t source) {
  return reporting_errors([&] { attach(storage, hold_bytes(storage_at(source)), storage_at(source).nbytes()); });
}

DRYNPU_API const char* drynpu_attach_address(int64_t storage, int64_t address, int64_t bytes) {
  return reporting_errors([&] { attach(storage, {reinterpret_cast<void*>(address), storage_at(storage).device()}, bytes); });
}

DRYNPU_API const char* drynpu_send_storage(int64_t storage, int64_t file, int64_t token, int64_t can_move, int64_t* out) {
  return reporting_errors([&] { *out = send_storage(storage_at(storage), static_cast<int>(file), token, can_move); });
}

DRYNPU_API const char* drynpu_attach_sent(int64_t storage, int64_t file, int64_t token, int64_t offset, int64_t bytes) {
  return reporting_errors([&] {
    attach(storage, receive_memory(static_cast<int>(file), token, offset, bytes, storage_at(storage).device()), bytes);
  });
}

DRYNPU_API const char* drynpu_collect_sent() {
  return reporting_errors(collect_sent_memory);
}

} // namespace drynpu

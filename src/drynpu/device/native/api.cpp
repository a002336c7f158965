// What Python calls, through ctypes: the core needs no Python headers, and dispatch modes do not see these.
// Each function returns null, or the message of the error that stopped it.
#include "allocator.h"
#include "autocast.h"
#include "boxed_kernel.h"
#include "checkpoint.h"
#include "generator.h"
#include "guard.h"
#include "hooks.h"
#include "notice.h"
#include "registration.h"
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
    register_checkpoint_metadata();
  });
}

DRYNPU_API const char* drynpu_register_autocast(const char* name, int64_t policy) {
  return reporting_errors([&] { register_autocast(name, static_cast<CastPolicy>(policy)); });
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

} // namespace drynpu

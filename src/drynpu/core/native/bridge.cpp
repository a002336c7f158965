// What Python calls, as operators: torch checks their types and carries their errors, and they need no Python headers.
// `core/__init__.py` declares the other side. A few more stand beside their subjects, in fragments like the one below.
#include <torch/library.h>

#include "dispatch/boxed_kernel.h"
#include "dispatch/call_count.h"
#include "dispatch/gates.h"
#include "dispatch/kernel_scope.h"
#include "dispatch/primitives.h"
#include "dispatch/registration.h"
#include "dispatch/widening.h"
#include "memory/allocator.h"
#include "memory/sharing.h"
#include "notice.h"
#include "profile.h"
#include "streams/generator.h"
#include "streams/guard.h"
#include "streams/hooks.h"

namespace drynpu {
namespace {

using Numbers = c10::Dict<std::string, int64_t>;

// Any index that DeviceIndex cannot hold becomes one that no card has.
c10::DeviceIndex narrow(int64_t card) {
  return static_cast<c10::DeviceIndex>(std::clamp<int64_t>(card, -2, 127));
}

void install(int64_t cards, int64_t capacity, Numbers given) {
  const auto fact = [&](const char* name) { return static_cast<size_t>(given.at(name)); };
  facts = {
      .request_padding = fact("request_padding"), .block_unit = fact("block_unit"),
      .largest_small_block = fact("largest_small_block"), .small_segment = fact("small_segment"),
      .medium_segment = fact("medium_segment"), .own_segment_from = fact("own_segment_from"),
      .own_segment_unit = fact("own_segment_unit"), .streams_in_pool = fact("streams_in_pool")};
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  install_cards(static_cast<int>(cards));
  c10::impl::DeviceGuardImplRegistrar(kNpu, new Guard);
  install_allocator(capacity);
#if DRYNPU_HAS_DEVICE_ALLOCATOR
  at::setHostAllocator(kNpu, &PinnedAllocator::instance());
#endif
  register_operators();
}

// Gives an empty storage memory that is not its own.
void attach(const c10::Storage& storage, c10::DataPtr data, size_t bytes) {
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
  storage.unsafeGetStorageImpl()->set_resizable(false);
}

} // namespace

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  using Text = const std::string&;
  using Tensors = std::vector<at::Tensor>;

  library.def("install", install);
  library.def("watch", Prefilter::watch);
  library.def("choose", [](Text overload, Text kind, Text choice) { choices[overload][kind] = choice; });
  library.def("add_gate", add_gate);
  library.def("register_autocast", register_autocast);
  library.def("widen", [](Text dtype) { set_widened(dtype == "fp16" ? at::kHalf : at::kBFloat16); });
  library.def("fill_new_memory", [](bool is_on) { primitives::fill_was_asked_for = is_on; });
  library.def("use_substitutes", [](int64_t level, int64_t find) {
    use_substitutes(reinterpret_cast<LevelFunction>(level), reinterpret_cast<FindSubstitute>(find));
  });
  library.def("enter_kernel", enter_kernel);
  library.def("leave_kernel", leave_kernel);
  library.def("in_kernel", in_kernel);
  library.def("count_operators_at", [](int64_t address) { operator_count = reinterpret_cast<int64_t*>(address); });
  library.def("notice", [](Text text) { notice(text.c_str()); });

  library.def("initialize", initialize_cards);
  library.def("require_lazy_init", [] { torch::utils::set_requires_device_init(kNpu, true); });
  library.def("require_cuda_init", [] { torch::utils::set_requires_device_init(c10::kCUDA, true); });
  library.def("card_count", [] { return int64_t{card_count()}; });
  library.def("current_card", [] { return int64_t{current_card()}; });
  library.def("set_current_card", [](int64_t card) { set_current_card(narrow(card)); });
  library.def("current_stream", [](int64_t card) { return current_stream(checked_card(narrow(card))); });
  library.def("set_current_stream", [](int64_t card, int64_t stream) { set_current_stream(checked_card(narrow(card)), stream); });
  library.def("set_default_generator", [](std::optional<at::Generator> generator) { set_default_generator(*generator); });

  library.def("configure_allocator", [](int64_t card, bool expandable, int64_t max_split_size) {
    ledger(narrow(card)).configure(expandable, max_split_size);
  });
  library.def("set_memory_fraction", [](int64_t card, double fraction) { ledger(narrow(card)).set_fraction(fraction); });
  library.def("keep_timeline", [](int64_t card, int64_t address) {
    ledger(narrow(card)).keep_timeline(reinterpret_cast<Timeline*>(address));
  });
  library.def("empty_cache", empty_caches);
  library.def("reset_peaks", [](int64_t card) { ledger(narrow(card)).reset_peaks(); });
  library.def("reset_totals", [](int64_t card) { ledger(narrow(card)).reset_totals(); });
  library.def("open_pool", [](int64_t card, int64_t pool) { ledger(narrow(card)).open_pool(pool); });
  library.def("close_pool", [](int64_t card, int64_t pool) { ledger(narrow(card)).close_pool(pool); });
  library.def("exchange_pool", [](int64_t card, int64_t pool) { return ledger(narrow(card)).exchange_pool(pool); });

  static PinnedAllocator& pinned = PinnedAllocator::instance();
  library.def("empty_pinned_cache", [] { pinned.empty_cache(); });
  library.def("reset_pinned_peaks", [] { pinned.reset_peak_stats(); });
  library.def("reset_pinned_totals", [] { pinned.reset_accumulated_stats(); });
  library.def("pin_range", [](int64_t address, int64_t bytes) { return pinned.pin(reinterpret_cast<char*>(address), bytes); });
  library.def("unpin_range", [](int64_t address) { return pinned.unpin(reinterpret_cast<char*>(address)); });

  library.def("host_aliases", [](Tensors tensors) { return std::ranges::transform(tensors, tensors.begin(), host_alias), tensors; });
  library.def("card_aliases", [](Tensors tensors, int64_t card) {
    std::ranges::transform(tensors, tensors.begin(), [&](const at::Tensor& tensor) { return card_alias(tensor, narrow(card)); });
    return tensors;
  });
  library.def("attach_weak_alias", [](c10::Storage storage, c10::Storage source) {
    attach(storage, hold_bytes(*source.unsafeGetStorageImpl()), source.nbytes());
  });
  library.def("attach_address", [](c10::Storage storage, int64_t address, int64_t bytes) {
    attach(storage, {reinterpret_cast<void*>(address), storage.device()}, bytes);
  });
  library.def("attach_sent", [](c10::Storage storage, int64_t file, int64_t token, int64_t offset, int64_t bytes) {
    attach(storage, receive_memory(static_cast<int>(file), token, offset, bytes, storage.device()), bytes);
  });
  library.def("send_storage", [](c10::Storage storage, int64_t file, int64_t token, bool can_move) {
    return send_storage(*storage.unsafeGetStorageImpl(), static_cast<int>(file), token, can_move);
  });
  library.def("collect_sent", collect_sent_memory);
}

} // namespace drynpu

#include "streams/cards.h"

#include <atomic>
#include <cstdlib>

namespace drynpu {
namespace {

int installed_cards = 0;
std::atomic<int> frozen_card_count{-1};
thread_local c10::DeviceIndex thread_card = 0;
thread_local c10::StreamId thread_streams[kMaxCards] = {};

// The list ends at the first empty item, foreign character or unknown id; out of order, it hides every card.
int count_visible(const char* ids) {
  int count = 0;
  long previous = -1;
  while (*ids >= '0' && *ids <= '9') {
    char* end = nullptr;
    const long id = std::strtol(ids, &end, 10);
    if (id <= previous) {
      return 0;
    }
    if (id >= installed_cards) {
      break;
    }
    ++count;
    previous = id;
    if (*end != ',') {
      break;
    }
    ids = end + 1;
  }
  return count;
}

[[noreturn]] void refuse_card(int index) {
  const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  const char* prefix = std::getenv("DRYNPU_OPTION_PREFIX"); // see options.py
  TORCH_CHECK(
      false, "Invalid device ID: npu:", index, " was asked for and ", card_count(), " NPU(s) are visible. ",
      visible ? c10::str("ASCEND_RT_VISIBLE_DEVICES is '", visible, "'; it takes ids in ascending order. ") : "",
      "drynpu simulates ", installed_cards, " card(s); ", prefix ? prefix : "--", "devices or DRYNPU_DEVICES sets the number.");
}

} // namespace

void install_cards(int count) {
  installed_cards = count;
}

int card_count() noexcept {
  if (const int frozen = frozen_card_count.load(std::memory_order_relaxed); frozen >= 0) {
    return frozen;
  }
  const char* visible = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  return visible ? count_visible(visible) : installed_cards;
}

void initialize_cards() {
  checked_card(0);
  frozen_card_count = card_count();
}

bool cards_initialized() {
  return frozen_card_count >= 0;
}

c10::DeviceIndex checked_card(c10::DeviceIndex index) {
  const c10::DeviceIndex card = index == -1 ? thread_card : index;
  if (card < 0 || card >= card_count()) {
    refuse_card(card);
  }
  return card;
}

c10::DeviceIndex current_card() {
  return thread_card;
}

void set_current_card(c10::DeviceIndex index) {
  thread_card = checked_card(index);
}

c10::StreamId current_stream(c10::DeviceIndex card) {
  return thread_streams[card];
}

void set_current_stream(c10::DeviceIndex card, c10::StreamId stream) {
  thread_streams[card] = stream;
}

} // namespace drynpu

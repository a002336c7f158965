// Which cards exist, and which card and stream each thread is using.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

namespace drynpu {

constexpr c10::DeviceType kNpu = c10::DeviceType::PrivateUse1;
constexpr int kMaxCards = 32;

void install_cards(int count);

// The cards that ASCEND_RT_VISIBLE_DEVICES shows: read anew on each call until initialize_cards().
int card_count() noexcept;
void initialize_cards();
bool cards_initialized();

// `index`, or the current card for -1. Raises if there is no such card.
c10::DeviceIndex checked_card(c10::DeviceIndex index);
c10::DeviceIndex current_card();
void set_current_card(c10::DeviceIndex index);

c10::StreamId current_stream(c10::DeviceIndex card);
void set_current_stream(c10::DeviceIndex card, c10::StreamId stream);

} // namespace drynpu

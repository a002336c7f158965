// torch's handle on cards, streams and events. Work runs at once, so nothing here ever waits.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <optional>

#include "cards.h"
#include "rules.h"

namespace drynpu {

class Guard final : public c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  using Event = std::atomic<Clock::time_point>;

 public:
  // Since when this thread has been capturing a graph. Nothing may wait for work that is only recorded.
  static inline thread_local std::optional<Clock::time_point> capturing_since;

  c10::DeviceType type() const override {
    return kNpu;
  }
  c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(card_count());
  }
  c10::Device getDevice() const override {
    return {kNpu, current_card()};
  }
  void setDevice(c10::Device device) const override {
    set_current_card(device.index());
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device previous = getDevice();
    setDevice(device);
    return previous;
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.index() >= 0 && device.index() < card_count()) {
      setDevice(device);
    }
  }
  void synchronizeDevice(c10::DeviceIndex card) const override {
    checked_card(card);
    if (capturing_since) {
      meet("capture-sync", "synchronize");
    }
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_stream(checked_card(device.index())));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_on(device, 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    // The card hands out streams from a pool of 32, which also bounds the allocator's per-stream caches.
    static std::atomic<uint32_t> created{0};
    return stream_on(device, 1 + created++ % 32);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*high_priority*/) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const noexcept override {
    const c10::DeviceIndex card = stream.device_index() == -1 ? current_card() : stream.device_index();
    if (card < 0 || card >= card_count()) {
      return stream;
    }
    const c10::Stream previous = getStream({kNpu, card});
    set_current_stream(card, stream.id());
    return previous;
  }
  bool queryStream(const c10::Stream&) const override {
    return true;
  }
  void synchronizeStream(const c10::Stream& stream) const override {
    if (capturing_since && stream.id() != 0) {
      meet("capture-sync", "synchronize");
    }
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex card, c10::EventFlag) const override {
    TORCH_CHECK(
        card == -1 || card == stream.device_index(), "Event device ", int(card),
        " does not match recording stream's device ", int(stream.device_index()), ".");
    if (!*event) {
      *event = new Event;
    }
    static_cast<Event*>(*event)->store(Clock::now());
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void*) const override {
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (capturing_since && event && static_cast<Event*>(event)->load() >= *capturing_since) {
      meet("capture-sync", "synchronize");
    }
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    TORCH_CHECK(start && end, "Both events must be recorded before calculating elapsed time.");
    const auto elapsed = static_cast<Event*>(end)->load() - static_cast<Event*>(start)->load();
    return std::chrono::duration<double, std::milli>(elapsed).count();
  }

 private:
  static c10::Stream stream_on(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kNpu, checked_card(device.index())}, id);
  }
};

} // namespace drynpu

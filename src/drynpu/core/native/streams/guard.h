// torch's handle on cards, streams and events. Kernels run at once, so only collectives are ever waited for.
#pragma once

#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <chrono>
#include <optional>

#include "profile.h"
#include "streams/cards.h"
#include "streams/waits.h"

namespace drynpu {

class Guard final : public c10::impl::DeviceGuardImplInterface {
  using Clock = std::chrono::steady_clock;
  using Event = std::atomic<Clock::time_point>;

 public:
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
    synchronize(card);
  }

  c10::Stream getStream(c10::Device device) const override {
    return stream_on(device, current_stream(checked_card(device.index())));
  }
  c10::Stream getDefaultStream(c10::Device device) const override {
    return stream_on(device, 0);
  }
  c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    // The card hands out streams from a pool, which also bounds the allocator's per-stream caches.
    static std::atomic<uint32_t> created{0};
    return stream_on(device, 1 + created++ % facts.streams_in_pool);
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
    note_wait("synchronize", stream.id() == 0 ? WaitFor::kUncapturedStream : WaitFor::kStream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex card, c10::EventFlag) const override {
    TORCH_CHECK(
        card == -1 || card == stream.device_index(), "Event device ", int(card),
        " does not match recording stream's device ", int(stream.device_index()), ".");
    if (!*event) {
      *event = new Event;
    }
    static_cast<Event*>(*event)->store(Clock::now());
    capture ? capture->record(*event, stream) : void();
  }
  void destroyEvent(void* event, c10::DeviceIndex) const noexcept override {
    delete static_cast<Event*>(event);
  }
  void block(void* event, const c10::Stream& stream) const override {
    capture ? capture->wait(event, stream) : void();
  }
  bool queryEvent(void*) const override {
    return true;
  }
  void synchronizeEvent(void* event) const override {
    if (capture && event && static_cast<Event*>(event)->load() >= capture->since) {
      note_wait("synchronize", WaitFor::kEventOrCard);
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

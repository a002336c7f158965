// What torch asks of an accelerator outside operators.
#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>

#include <cstring>

#include "memory/allocator.h"
#include "memory/pinned.h"
#include "streams/generator.h"

namespace drynpu {

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override {
    return true;
  }
  bool isAvailable() const override {
    return card_count() > 0;
  }
  bool hasPrimaryContext(c10::DeviceIndex) const override {
    return cards_initialized();
  }
  c10::DeviceIndex deviceCount() const override {
    return static_cast<c10::DeviceIndex>(card_count());
  }
  c10::DeviceIndex getCurrentDevice() const override {
    return current_card();
  }
  void setCurrentDevice(c10::DeviceIndex card) const override {
    set_current_card(card);
  }
  c10::DeviceIndex exchangeDevice(c10::DeviceIndex card) const override {
    const c10::DeviceIndex previous = current_card();
    set_current_card(card);
    return previous;
  }
  c10::DeviceIndex maybeExchangeDevice(c10::DeviceIndex card) const override {
    return exchangeDevice(card);
  }
  at::Device getDeviceFromPtr(void*) const override {
    return {kNpu, current_card()};
  }
  const at::Generator& getDefaultGenerator(c10::DeviceIndex card) const override {
    return default_generator(card);
  }
  at::Generator getNewGenerator(c10::DeviceIndex card) const override {
    return new_generator(card);
  }
  at::Allocator* getPinnedMemoryAllocator() const override {
    return &PinnedAllocator::instance();
  }
  bool isPinnedPtr(const void* pointer) const override {
    return PinnedAllocator::instance().contains(pointer);
  }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
    c10::DataPtr resized = allocate_on(storage.device().index(), bytes);
    if (const size_t kept = std::min(bytes, storage.nbytes()); kept && storage.data()) {
      std::memcpy(resized.get(), storage.data(), kept);
    }
    storage.set_data_ptr_noswap(std::move(resized));
    storage.set_nbytes(bytes);
  }
};

} // namespace drynpu

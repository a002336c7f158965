// What torch's profiler asks of a device when it is given use_device="npu".
#include <torch/csrc/profiler/stubs/base.h>

namespace drynpu {
namespace {

// No work runs on a card, so no time is put down to one.
class NoCardTime final : public torch::profiler::impl::ProfilerStubs {
  using Event = torch::profiler::impl::ProfilerVoidEventStub;

 public:
  bool enabled() const override {
    return true;
  }
  void record(c10::DeviceIndex*, Event*, int64_t*) const override {}
  float elapsed(const Event*, const Event*) const override {
    return 0;
  }
  void mark(const char*) const override {}
  void rangePush(const char*) const override {}
  void rangePop() const override {}
  void onEachDevice(std::function<void(int)>) const override {}
  void synchronize() const override {}
};

const bool profiler_stubs_registered = (torch::profiler::impl::registerPrivateUse1Methods(new NoCardTime), true);

} // namespace
} // namespace drynpu

#include "generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>

#include <cstring>

#include "cards.h"
#include "torch_compat.h"

namespace drynpu {
namespace {

constexpr uint64_t kOffsetUnit = 4;

class CardGenerator final : public c10::GeneratorImpl {
 public:
  explicit CardGenerator(c10::DeviceIndex card)
      : GeneratorImpl({kNpu, card}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)) {}

  void set_current_seed(uint64_t seed) override {
    seed_ = seed;
    offset_ = 0;
  }
  uint64_t current_seed() const override {
    return seed_;
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return seed_;
  }
  void set_offset(uint64_t offset) override {
    TORCH_CHECK(offset % kOffsetUnit == 0, "offset must be a multiple of 4");
    offset_ = offset;
  }
  uint64_t get_offset() const override {
    return offset_;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    const uint64_t words[] = {seed_, offset_};
    at::TensorBase state = at::detail::empty_cpu({sizeof words}, at::kByte);
    std::memcpy(state.mutable_data_ptr(), words, sizeof words);
    return state.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& state) override {
    at::detail::check_rng_state(state);
    uint64_t words[] = {0, 0};
    TORCH_CHECK(state.numel() == sizeof words || state.numel() == sizeof seed_, "RNG state is wrong size");
    std::memcpy(words, state.data(), state.numel());
    set_offset(words[1]);
    seed_ = words[0];
  }

 private:
  CardGenerator* clone_impl() const override {
    auto* copy = new CardGenerator(device_.index());
    copy->seed_ = seed_;
    copy->offset_ = offset_;
    return copy;
  }

  uint64_t seed_ = c10::default_rng_seed_val;
  uint64_t offset_ = 0;
};

at::Generator* const default_generators = new at::Generator[kMaxCards];

uint64_t splitmix64(uint64_t& state) {
  uint64_t bits = state += 0x9E3779B97F4A7C15;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

} // namespace

at::Generator new_generator(c10::DeviceIndex card) {
  return at::make_generator<CardGenerator>(checked_card(card));
}

const at::Generator& default_generator(c10::DeviceIndex card) {
  const at::Generator& generator = default_generators[checked_card(card)];
  if (!generator.defined()) { // only torch's Python functions do this first: not torch.ops, nor a loaded program
    torch::utils::device_lazy_init(kNpu);
  }
  TORCH_CHECK(generator.defined(), "The NPU is not initialised: call torch.npu.init() first.");
  return generator;
}

void set_default_generator(c10::GeneratorImpl* generator) {
  default_generators[generator->device().index()] =
      at::Generator(c10::intrusive_ptr<c10::GeneratorImpl>::reclaim_copy(generator));
}

at::Generator draw_host_generator(const at::Generator& generator) {
  TORCH_CHECK(
      generator.device().type() == kNpu, "Expected a 'npu' device type for generator but found '",
      generator.device().type(), "'");
  c10::GeneratorImpl* source = generator.unsafeGetGeneratorImpl();
  uint64_t seed = 0, offset = 0;
  {
    std::lock_guard lock(source->mutex_);
    seed = source->current_seed();
    offset = source->get_offset();
    source->set_offset(offset + kOffsetUnit);
  }
  // The whole state is filled: the twister's own seeding keeps 32 bits, and long runs would repeat a mask.
  uint64_t mixer = splitmix64(seed) ^ offset;
  mixer = splitmix64(mixer);
  at::Generator host = at::detail::createCPUGenerator(mixer);
  auto* twister = host.get<at::CPUGeneratorImpl>();
  at::mt19937 engine = twister->engine();
  at::mt19937_data_pod data = engine.data();
  for (uint32_t& word : data.state_) {
    word = static_cast<uint32_t>(splitmix64(mixer));
  }
  engine.set_data(data);
  twister->set_engine(engine);
  return host;
}

} // namespace drynpu

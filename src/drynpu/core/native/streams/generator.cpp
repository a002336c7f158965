#include "streams/generator.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <torch/library.h>

#include <cstring>

#include "dispatch/kernel_scope.h"
#include "dispatch/verdicts.h"
#include "streams/cards.h"
#include "streams/waits.h"
#include "torch_compat.h"

namespace drynpu {
namespace {

constexpr uint64_t kOffsetUnit = 4;

struct State {
  uint64_t seed = c10::default_rng_seed_val;
  uint64_t offset = 0;
};

// Generators can share one, and exchange theirs, through the graphsafe methods.
struct SharedState : State {
  static inline std::atomic<uint64_t> made{0};
  const uint64_t id = made++;
};

thread_local uint64_t private_start = 0;
thread_local std::unordered_map<uint64_t, State> private_states; // by the shared state's id

void refuse_in_capture(const char* attempt) {
  if (capture && !in_kernel()) {
    refuse("capture-generator", c10::str("Cannot ", attempt, " during NPU graph capture"));
  }
}

class CardGenerator final : public c10::GeneratorImpl {
 public:
  CardGenerator(c10::DeviceIndex card, std::shared_ptr<SharedState> shared)
      : GeneratorImpl({kNpu, card}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)), shared_(std::move(shared)) {}
  explicit CardGenerator(c10::DeviceIndex card) : CardGenerator(card, std::make_shared<SharedState>()) {
    refuse_in_capture("construct a new NPUGeneratorImpl");
  }

  uint64_t state_id() const {
    return shared_->id;
  }
  State& state() const {
    if (private_start) {
      private_states.try_emplace(state_id(), State{shared_->seed, private_start});
    }
    const auto found = private_states.find(state_id());
    return found == private_states.end() ? *shared_ : found->second;
  }
  uint64_t reserve(uint64_t count) {
    std::lock_guard lock(mutex_);
    const State before = state();
    state().offset += count;
    return (private_states[state_id()] = before).offset;
  }

  void set_current_seed(uint64_t seed) override {
    move_to({seed, 0});
  }
  uint64_t current_seed() const override {
    return state().seed;
  }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(true));
    return current_seed();
  }
  void set_offset(uint64_t offset) override {
    refuse_in_capture("call NPUGeneratorImpl::set_offset");
    move_to({current_seed(), offset});
  }
  uint64_t get_offset() const override {
    refuse_in_capture("call NPUGeneratorImpl::get_offset");
    return state().offset;
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(State)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), &state(), sizeof(State));
    return bytes.getIntrusivePtr();
  }
  void set_state(const c10::TensorImpl& bytes) override {
    at::detail::check_rng_state(bytes);
    State given;
    TORCH_CHECK(bytes.numel() == sizeof given || bytes.numel() == sizeof given.seed, "RNG state is wrong size");
    std::memcpy(&given, bytes.data(), bytes.numel());
    move_to(given);
  }
  c10::intrusive_ptr<c10::GeneratorImpl> graphsafe_get_state() const override {
    return c10::make_intrusive<CardGenerator>(device_.index(), shared_);
  }
  void graphsafe_set_state(const c10::intrusive_ptr<c10::GeneratorImpl>& other) override {
    TORCH_CHECK(other->device().type() == kNpu, "Expected a NPU Generator");
    shared_ = static_cast<const CardGenerator&>(*other).shared_;
  }

 private:
  void move_to(State next) {
    TORCH_CHECK(next.offset % kOffsetUnit == 0, "offset must be a multiple of 4");
    if (capture && !in_kernel() && next.seed != current_seed()) {
      refuse(
          "capture-generator",
          "set_current_seed can be called during stream capture only if new seed is the same as the original seed");
    }
    state() = next;
  }
  CardGenerator* clone_impl() const override {
    auto* copy = new CardGenerator(device_.index());
    copy->state() = state();
    return copy;
  }

  std::shared_ptr<SharedState> shared_;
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

void set_default_generator(const at::Generator& generator) {
  default_generators[generator.device().index()] = generator;
}

at::Generator draw_host_generator(const at::Generator& generator) {
  TORCH_CHECK(
      generator.device().type() == kNpu, "Expected a 'npu' device type for generator but found '",
      generator.device().type(), "'");
  auto* source = generator.get<CardGenerator>();
  std::unique_lock lock(source->mutex_);
  auto [seed, offset] = source->state();
  source->state().offset += kOffsetUnit;
  lock.unlock();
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

// These keep a graph's draws apart from other threads'.
TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  // For a capture: this thread gets its own copy of every generator, at the offset `start`. 0 drops its copies.
  library.def("draw_privately(int start) -> ()", [](int64_t start) {
    private_start = start;
    private_states.clear();
  });
  // Moves the generator on by `count`, and returns where it was. From there this thread draws on a copy.
  library.def("reserve_draws", [](std::optional<at::Generator> generator, int64_t count) {
    return static_cast<int64_t>(generator->get<CardGenerator>()->reserve(count));
  });
  library.def("state_id", [](std::optional<at::Generator> generator) {
    return static_cast<int64_t>(generator->get<CardGenerator>()->state_id());
  });
}

} // namespace drynpu

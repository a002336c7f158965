#include "executor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <c10/util/ScopeExit.h>

#include "outline.h"
#include "values.h"

namespace drynpu::shapes {
namespace {

struct Argument {
  at::Tensor tensor;
  State state;
  bool is_read, is_written;
};

void tell_python(const char* event, const Operator& op) {
  static const auto note = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu_shapes::note", "");
  if (!is_quiet) {
    const Unobserved unobserved;
    c10::Stack stack{event, op.schema().name()};
    note.redispatchBoxed(kCpu, &stack);
  }
}

class Call {
 public:
  Call(const Operator& op, c10::Stack& stack) : op_(op), stack_(stack) {
    const Values values = op.arguments(stack);
    for (size_t position = 0; position < values.size(); ++position) {
      for_each_tensor(values[position], [&](const at::Tensor& tensor) {
        is_plain_ &= tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_nested();
        tensors_.push_back({tensor, state_of(tensor), op.reads(position), op.writes(position)});
      });
    }
  }

  void run() {
    if (!is_plain_) { // a composite, which a card's gate has sent here with the card's tensors
      return op_.on_cpu.callBoxed(op_.handle, kCpu, &stack_);
    }
    reads_unreal_ = any([](const Argument& each) { return each.is_read && each.state.content != Content::kTrue; });
    const bool has_hollow = any([](const Argument& each) { return each.state.is_hollow(); });
    if (reads_unreal_ && assumed != &op_ && op_.handle.hasKernelForDispatchKey(kAssumptionKey)) {
      return assume();
    }
    if (op_.schema().returns().size() == 1 && !op_.schema().returns()[0].type()->isSubtypeOf(*c10::TensorType::get()) &&
        op_.schema().returns()[0].type()->kind() != c10::TypeKind::ListType) {
      return read();
    }
    const bool has_floats = tensors_.empty() || any([](const Argument& each) { return each.state.holds_floats; });
    if (has_hollow || has_floats || reads_unreal_ || op_.draws_a_mask) {
      outline_ = outline_of(op_, op_.arguments(stack_));
    }
    if (!outline_) { // the CPU's kernel has the last word on a call that is wrong
      compute();
      return has_hollow ? tell_python("computed", op_) : void();
    }
    if (makes_large_floats() || (has_hollow && !is_cheap_or_needed())) {
      return pretend();
    }
    if (!reads_unreal_) {
      return use_stand_ins(), compute();
    }
    const c10::Stack untouched = stack_;
    try {
      use_stand_ins(), compute();
    } catch (const c10::Error&) { // its shapes are right, so it minds a value that was made up
      stack_ = untouched;
      pretend();
    }
  }

 private:
  static inline thread_local const Operator* assumed = nullptr; // Python calls it again for what needs no assumption

  template <class Test>
  bool any(Test test) const {
    return std::ranges::any_of(tensors_, test);
  }

  bool makes_large_floats() const {
    const auto is_large = [&](const Shape& shape) { return (is_inexact(shape.dtype) || op_.draws_a_mask) && shape.bytes() >= hollow_from; };
    auto shape = outline_->written.begin();
    return std::ranges::any_of(outline_->made, is_large) || any([&](const Argument& each) {
      if (!each.is_written) {
        return false;
      }
      const Shape& after = *shape++;
      const bool is_new = op_.draws_a_mask || after.sizes != each.tensor.sizes();
      return each.state.is_hollow() ? each.state.holds_floats : is_new && is_large(after);
    });
  }

  // Whether every element of the result is the same.
  bool is_uniform() const {
    return op_.keeps_truth || (op_.is_pointwise && !any([](const Argument& each) {
      const bool varies = each.is_read && !each.state.is_hollow() && each.tensor.numel() > 1;
      return varies || (each.is_written && !covers_storage(each.tensor));
    }));
  }

  bool moves_floats_as_bytes() const {
    return any([](const Argument& each) { return each.state.holds_floats && !is_inexact(each.tensor.scalar_type()); });
  }

  // A small part of a hollow tensor costs little, and integers keep their true values wherever they have any.
  bool is_cheap_or_needed() const {
    const auto has_floats = [](const Shape& shape) { return is_inexact(shape.dtype); };
    if (!any([](const Argument& each) { return each.state.is_hollow() && bytes_of(each.tensor) >= hollow_from; })) {
      return true;
    }
    const bool clears = !reads_unreal_ && !op_.draws_a_mask;
    return std::ranges::none_of(outline_->made, has_floats) && std::ranges::none_of(outline_->written, has_floats) &&
        !moves_floats_as_bytes() && (clears || !is_uniform());
  }

  void use_stand_ins() {
    const Values values = op_.arguments(stack_);
    for (size_t position = 0; position < values.size(); ++position) {
      values[position] = with_tensors(values[position], [&](const at::Tensor& tensor) {
        const State state = state_of(tensor);
        if (state.is_hollow() && op_.writes(position)) {
          give_data(tensor, state);
        }
        return state.is_hollow() && !op_.writes(position) ? stand_in_for(tensor, state) : tensor;
      });
    }
  }

  void compute() {
    const bool keeps_infinity = reads_unreal_ && holds_infinity(op_.arguments(stack_));
    {
      const Computing computing;
      op_.on_cpu.callBoxed(op_.handle, kCpu, &stack_);
    }
    const auto mark = [&](const at::Tensor& tensor) {
      if (reads_unreal_ && tensor.has_storage()) {
        set_state(tensor, Content::kMadeUp);
        make_finite(tensor, keeps_infinity);
      }
    };
    for (const Argument& each : tensors_) {
      if (each.is_written && !reads_unreal_ && covers_storage(each.tensor)) {
        set_state(each.tensor, Content::kTrue);
      } else if (each.is_written) {
        mark(each.tensor);
      }
    }
    for (size_t position = 0; const c10::IValue& result : op_.results(stack_)) {
      if (!op_.schema().returns()[position++].alias_info()) {
        for_each_tensor(result, mark);
      }
    }
  }

  // For `item` and its like.
  void read() {
    const bool is_value = op_.schema().name() != "aten::_fused_sdp_choice";
    if (is_value) {
      use_stand_ins();
    }
    compute();
    if (reads_unreal_ && is_value) {
      if (stack_.back().isDouble() && !std::isfinite(stack_.back().toDouble())) {
        stack_.back() = 1.0;
      }
      tell_python("read", op_);
    }
  }

  void pretend() {
    const Values values = op_.arguments(stack_);
    const double value = value_of_result(op_, values);
    const bool has_integers = op_.is_pointwise || op_.keeps_truth || op_.draws_a_mask;
    const auto value_for = [&](at::ScalarType dtype) { return is_inexact(dtype) || has_integers ? value : 0; };
    auto written = outline_->written.begin();
    for (const Argument& each : tensors_) {
      if (each.is_written) {
        const Shape& shape = *written++;
        if (shape.sizes != each.tensor.sizes()) {
          resize(each.tensor, shape);
        }
        write(each, value_for(shape.dtype));
      }
    }
    c10::Stack results;
    auto made = outline_->made.begin();
    for (const c10::IValue& result : outline_->results) {
      const c10::AliasInfo* alias = op_.schema().returns()[results.size()].alias_info();
      results.push_back(alias ? argument_for(*alias) : with_tensors(result, [&](const at::Tensor&) {
        const Shape& shape = *made++;
        const at::Tensor tensor = at::detail::empty_strided_cpu(shape.sizes, shape.strides, shape.dtype);
        make_up(tensor, value_for(shape.dtype));
        return tensor;
      }));
    }
    torch::jit::drop(stack_, values.size());
    stack_.insert(stack_.end(), std::make_move_iterator(results.begin()), std::make_move_iterator(results.end()));
  }

  static void resize(const at::Tensor& tensor, const Shape& shape) {
    const Computing computing;
    const Unobserved unobserved;
    tensor.resize_(shape.sizes);
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(shape.sizes, shape.strides);
  }

  // A small tensor that is updated, such as a flag for overflow, stays as it is.
  void write(const Argument& target, double value) const {
    const at::Tensor& tensor = target.tensor;
    const State state = state_of(tensor);
    const bool is_large = tensor.storage().nbytes() >= hollow_from;
    if (state.is_hollow() || (is_large && (moves_floats_as_bytes() || covers_storage(tensor)))) {
      const bool is_whole = covers_storage(tensor) && (op_.is_pointwise || !target.is_read || op_.draws_a_mask);
      if (moves_floats_as_bytes() && !state.holds_floats) {
        set_state(all_of(tensor.storage(), at::kFloat), Content::kHollow, 1);
      } else {
        set_state(tensor, Content::kHollow, is_whole ? value : state.value);
      }
    } else if (!is_large && !target.is_read) {
      make_up(tensor, value);
    } else {
      set_state(tensor, Content::kMadeUp);
    }
  }

  c10::IValue argument_for(const c10::AliasInfo& alias) const {
    const auto& parameters = op_.schema().arguments();
    const auto found = std::ranges::find_if(parameters, [&](const c10::Argument& each) { return each.alias_info() && *each.alias_info() == alias; });
    return op_.arguments(stack_)[found - parameters.begin()];
  }

  void assume() {
    const Unobserved unobserved;
    const auto restore = c10::make_scope_exit([outer = std::exchange(assumed, &op_)] { assumed = outer; });
    op_.handle.redispatchBoxed(c10::DispatchKeySet(kAssumptionKey), &stack_);
    // Python has held the results, and the card takes over only memory that nothing else refers to.
    for (size_t position = 0; c10::IValue& result : op_.results(stack_)) {
      if (!op_.schema().returns()[position++].alias_info()) {
        result = with_tensors(result, [](const at::Tensor& tensor) { return tensor.clone(); });
      }
    }
  }

  const Operator& op_;
  c10::Stack& stack_;
  c10::SmallVector<Argument, 4> tensors_;
  std::shared_ptr<const Outline> outline_;
  bool is_plain_ = true;
  bool reads_unreal_ = false;
};

} // namespace

void execute(const Operator& op, c10::Stack& stack) {
  Computing::is_on ? op.on_cpu.callBoxed(op.handle, kCpu, &stack) : Call(op, stack).run();
}

} // namespace drynpu::shapes

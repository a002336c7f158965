// What stands between a call and the rules. It costs a mask for each argument; only a match goes on to `verdicts.h`.
#pragma once

#include <ATen/core/IListRef.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <span>

#include "dispatch/layout.h"
#include "dispatch/verdicts.h"

namespace drynpu {

// What an argument is like. Tensors that are not on a card have no traits.
struct Traits {
  static constexpr uint64_t kGiven = uint64_t{1} << 63, kSparse = kGiven >> 1, kChannelsLast = kGiven >> 2,
                            kInternalFormat = kGiven >> 3;

  uint64_t bits = 0; // those above, and one for each ScalarType
  int64_t rank = 0;

  void add(const at::Tensor& tensor) {
    if (tensor.defined() && tensor.key_set().has_backend(c10::BackendComponent::PrivateUse1Bit)) {
      bits |= kGiven | uint64_t{1} << static_cast<int>(tensor.scalar_type()) | (tensor.is_sparse() ? kSparse : 0);
      bits |= has_internal_formats.load(std::memory_order_relaxed) && is_in_internal_format(tensor) ? kInternalFormat : 0;
      rank = std::max(rank, tensor.dim());
    }
  }
  void add(const at::ITensorListRef& tensors) {
    for (const at::Tensor& tensor : tensors) {
      add(tensor);
    }
  }
  void add(at::ScalarType dtype) {
    bits |= kGiven | uint64_t{1} << static_cast<int>(dtype);
  }
  void add(at::MemoryFormat format) {
    bits |= format == at::MemoryFormat::ChannelsLast || format == at::MemoryFormat::ChannelsLast3d ? kChannelsLast : 0;
  }
  template <class Value>
  void add(const std::optional<Value>& value) {
    value ? add(*value) : void();
  }
  template <class Other>
  void add(const Other&) {}
  void add(const c10::IValue& value, const c10::TypePtr& declared);
};

// One for each overload. It lasts as long as the process.
class Prefilter {
 public:
  static Prefilter& of(const c10::OperatorName& name);
  template <class Op>
  static Prefilter& of() {
    static Prefilter& found = of({Op::name, Op::overload_name});
    return found;
  }

  // Calls reach the rules if `argument` has one of the named traits or exceeds the rank; with neither, always.
  static void watch(
      const std::string& overload, const std::string& argument, const std::vector<std::string>& traits,
      std::optional<int64_t> max_rank, bool has_predicate);

  // These raise as the card does, or return the notes that apply.
  Verdict check(std::span<const c10::IValue> arguments) const;
  template <class... Arguments>
  Verdict check_unboxed(const Arguments&... arguments) const {
    size_t position = 0;
    if (!always_ && !(matches(position++, traits_of(arguments)) || ...)) {
      return {};
    }
    const c10::IValue boxed[]{c10::IValue(arguments)...};
    return check(boxed);
  }

 private:
  struct Watch {
    uint64_t bits = 0;
    int64_t max_rank = std::numeric_limits<int64_t>::max();
  };

  template <class Value>
  static Traits traits_of(const Value& value) {
    Traits traits;
    traits.add(value);
    return traits;
  }
  bool matches(size_t position, const Traits& traits) const {
    return (traits.bits & (watches_[position].bits | of_any_operator_)) || traits.rank > watches_[position].max_rank;
  }

  // A library's operator gets here only through the host fallback.
  explicit Prefilter(const c10::OperatorHandle& op)
      : op_(op), watches_(op.schema().arguments().size()), always_(!op.schema().name().starts_with("aten::")) {}

  static inline uint64_t of_any_operator_ = 0;
  const c10::OperatorHandle op_;
  std::vector<Watch> watches_;
  bool always_;
  bool has_predicate_ = false;
};

// For a kernel that does not go through the boxed one.
template <class Op, auto kernel>
struct Checked;

template <class Op, class Result, class... Arguments, Result (*kernel)(Arguments...)>
struct Checked<Op, kernel> {
  static Result run(Arguments... arguments) {
    Prefilter::of<Op>().check_unboxed(arguments...);
    return kernel(arguments...);
  }
};

} // namespace drynpu

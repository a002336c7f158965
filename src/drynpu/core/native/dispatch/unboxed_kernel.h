// The boxed kernel's steps without the boxing, for the operators that models call most on small tensors.
// Boxing takes a reference to each tensor, for which torch may have to take Python's lock.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/add_ops.h>
#include <ATen/ops/mul_ops.h>
#include <ATen/ops/neg_ops.h>
#include <ATen/ops/result_type_native.h>
#include <ATen/ops/sub_ops.h>

#include "dispatch/boxed_kernel.h"
#include "dispatch/call_count.h"
#include "streams/waits.h"

namespace drynpu {

// These compute straight into a contiguous result, which saves a copy. A rotary embedding is made of them.
template <class Op>
struct OutForm : std::type_identity<void> {};
template <>
struct OutForm<at::_ops::add_Tensor> : std::type_identity<at::_ops::add_out> {};
template <>
struct OutForm<at::_ops::sub_Tensor> : std::type_identity<at::_ops::sub_out> {};
template <>
struct OutForm<at::_ops::mul_Tensor> : std::type_identity<at::_ops::mul_out> {};
template <>
struct OutForm<at::_ops::neg> : std::type_identity<at::_ops::neg_out> {};

// Undefined if the CPU's own result would be contiguous.
inline at::Tensor contiguous_result(const at::Tensor& self, const at::Tensor& other, const at::Scalar& = {}) {
  if (!is_permuted(self) && !is_permuted(other)) {
    return {};
  }
  at::Tensor result(at::detail::empty_cpu(at::infer_size_dimvector(self.sizes(), other.sizes()), at::native::result_type(self, other)));
  return mark_rearranged(result), result;
}
inline at::Tensor contiguous_result(const at::Tensor& self) {
  return contiguous_result(self, self);
}

template <class Op, class Signature = typename Op::schema>
class UnboxedKernel;

template <class Op, class Result, class... Arguments>
class UnboxedKernel<Op, Result(Arguments...)> {
 public:
  static Result run(Arguments... arguments) {
    static const c10::OperatorHandle op = c10::Dispatcher::singleton().findSchemaOrThrow(Op::name, Op::overload_name);
    static const OperatorInfo info(op);
    auto& first = std::get<0>(std::tie(arguments...));
    if (wait_watchers || info.substitute().first || !is_plain(info, first)) {
      static const auto boxed = c10::BoxedKernel::makeFromFunctor(std::make_unique<BoxedKernel>(c10::DispatchKey::CPU));
      return c10::impl::BoxedKernelWrapper<Result(Arguments...)>::call(boxed, op, kHost, arguments...);
    }
    info.prefilter.check_unboxed(arguments...);
    HostCall call(info.name);
    const OperatorInfo::Argument* next = info.arguments.data();
    // Braces, because they evaluate in order.
    std::tuple<decltype(lend(call, next, arguments))...> lent{lend(call, next, arguments)...};
    call.check_devices();
    Result result = std::apply([&](auto&... values) -> Result { return compute(info, values...); }, lent);
    if (info.computes) {
      count_operator();
    }
    if constexpr (std::is_reference_v<Result>) { // in place
      call.write_back();
      return first;
    } else if constexpr (std::is_same_v<Result, at::Tensor>) {
      if (info.layout != Layout::kTorchs) {
        lay_out(result, info.follows_inputs && call.has_rearranged());
      }
      return call.take(std::move(result));
    } else {
      return result;
    }
  }

 private:
  static constexpr c10::DispatchKeySet kHost{c10::DispatchKey::CPU};

  template <class... Values>
  static Result compute(const OperatorInfo& info, Values&... values) {
    using Out = typename OutForm<Op>::type;
    if constexpr (!std::is_void_v<Out>) {
      if (at::Tensor out = info.layout == Layout::kTorchs ? at::Tensor() : contiguous_result(values...); out.defined()) {
        Out::redispatch(kHost, values..., out);
        return out;
      }
    }
    return Op::redispatch(kHost, values...);
  }

  template <class First>
  static bool is_plain(const OperatorInfo& info, const First& first) {
    if constexpr (std::is_same_v<First, at::Tensor>) {
      return info.matrix_work == MatrixWork::kNone || !is_widened(first.scalar_type());
    }
    return true;
  }

  template <class Value>
  static decltype(auto) lend(HostCall& call, const OperatorInfo::Argument*& next, Value& value) {
    using Plain = std::remove_const_t<Value>;
    static_assert(!std::is_same_v<Plain, std::optional<at::Tensor>> && !std::is_same_v<Plain, at::TensorList>);
    if constexpr (std::is_same_v<Plain, at::Tensor>) {
      return const_cast<Value&>(call.lend(value, next++->parameter));
    } else if constexpr (std::is_same_v<Plain, at::ITensorListRef>) {
      std::vector<at::Tensor> tensors;
      tensors.reserve(value.size());
      for (const at::Tensor& tensor : value) {
        tensors.push_back(call.lend(tensor, next->parameter));
      }
      ++next;
      return tensors;
    } else {
      return (value);
    }
  }
};

} // namespace drynpu

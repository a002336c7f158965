// The boxed kernel's steps without the boxing, for the operators that models call most on small tensors.
// Boxing takes a reference to each tensor, for which torch may have to take Python's lock.
#pragma once

#include "dispatch/boxed_kernel.h"
#include "streams/waits.h"

namespace drynpu {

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
    Result result = std::apply([](auto&... values) -> Result { return Op::redispatch(kHost, values...); }, lent);
    if constexpr (std::is_reference_v<Result>) { // in place
      call.write_back();
      return first;
    } else if constexpr (std::is_same_v<Result, at::Tensor>) {
      return call.take(std::move(result));
    } else {
      return result;
    }
  }

 private:
  static constexpr c10::DispatchKeySet kHost{c10::DispatchKey::CPU};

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

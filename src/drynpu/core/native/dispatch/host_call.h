// One call of a CPU kernel on a card's tensors. Arguments are lent as CPU aliases of the same memory, and
// results are moved onto the card. The caller's tensors never change device, so threads can share them.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/SmallVector.h>

#include "memory/allocator.h"

namespace drynpu {

// Where a tensor argument may live, besides on the call's card.
enum class Placement : uint8_t {
  kCardOrHostScalar,
  kCardOrHost, // indices, lengths
  kCardOrAnyScalar, // a fill value
  kAnywhere, // the two sides of a copy
};

struct Parameter {
  const char* name;
  bool written = false;
  Placement placement = Placement::kCardOrHostScalar;
  bool in_list = false;
};

// For code that works on the host for longer than one call. The alias keeps the card's memory alive.
at::Tensor host_alias(const at::Tensor& tensor);
// A card tensor on a host tensor's memory, which is charged to `card` unless it is a card's already.
at::Tensor card_alias(const at::Tensor& tensor, c10::DeviceIndex card);

class HostCall {
 public:
  explicit HostCall(const char* operator_name);
  ~HostCall();
  HostCall(const HostCall&) = delete;

  // The alias of a card tensor; any other tensor itself. `tensor` must outlive the call.
  const at::Tensor& lend(const at::Tensor& tensor, const Parameter& parameter);
  void use_card(c10::DeviceIndex card, const char* parameter_name);

  // Raises unless the arguments lent so far may be used together. Call it before the kernel.
  void check_devices();
  // A bit for each ScalarType among the card's tensors.
  uint64_t dtypes() const {
    return dtypes_;
  }
  // Whether one of them is marked, as `layout.h` explains.
  bool has_rearranged() const {
    return has_rearranged_;
  }
  c10::DeviceIndex card() const {
    return card_;
  }

  // For an `out` that the kernel has resized. Call it before write_back().
  void make_resized_contiguous();
  // Gives written arguments the shape and storage that the kernel left on their aliases.
  void write_back();
  // The card tensor for one of the kernel's results. Call it after write_back().
  at::Tensor take(at::Tensor result);

  struct Loan;
  struct Loans;

 private:
  Loan& next_loan();
  const at::Tensor& lend_dense(const at::Tensor& tensor, const Parameter& parameter);
  const at::Tensor& lend_sparse(const at::Tensor& tensor, const Parameter& parameter);
  void write_back_dense(Loan& loan);
  at::Tensor take_sparse(const at::Tensor& result);
  c10::Storage take_storage(const c10::Storage& storage, bool exclusive);
  void refuse_device(c10::Device other, const char* parameter_name) const;

  const char* operator_name_;
  c10::DeviceIndex card_ = -1;
  bool writes_ = false;
  bool has_rearranged_ = false;
  bool writes_to_host_ = false; // and so may read from there too
  uint64_t dtypes_ = 0;
  const char* stranger_name_ = nullptr; // the first argument that is on no card and has to be
  c10::Device stranger_device_ = c10::kCPU;
  Loans& loans_;
  const size_t first_loan_;
  WorkingFor working_for_{card_};
  c10::impl::ExcludeDispatchKeyGuard plain_cpu_;
};

} // namespace drynpu

#include "dispatch/host_call.h"

#include <ATen/SparseTensorImpl.h>
#include <c10/core/CPUAllocator.h>

#include <cstring>

#include "dispatch/layout.h"
#include "dispatch/verdicts.h"
#include "memory/host_memory.h"

namespace drynpu {
namespace {

using c10::DispatchKey;
using c10::DispatchKeySet;

// Aliases are reused: building them anew costs as much as a small operator.
constexpr size_t kLoansKept = 64;
// Only written lists and `out=` need to know that two arguments overlap; a bound keeps long lists linear.
constexpr size_t kLoansSearchedFromList = 8;

constexpr DispatchKeySet kAboveKernels =
    c10::autograd_dispatch_keyset_with_ADInplaceOrView | DispatchKeySet(DispatchKey::AutocastCPU);

class Alias final : public c10::TensorImpl {
 public:
  explicit Alias(c10::Storage storage)
      : TensorImpl(std::move(storage), DispatchKeySet(DispatchKey::CPU), caffe2::TypeMeta::Make<float>()) {
    version_counter_ = c10::VariableVersion(0); // the loan may be reused outside inference mode
  }

  void mirror(const c10::TensorImpl& source) {
    copy_generic_tensor_metadata(&source, this);
    device_opt_ = c10::Device(c10::kCPU);
    constexpr DispatchKeySet dropped = c10::python_ks | DispatchKeySet(DispatchKey::AutocastPrivateUse1);
    key_set_ = (source.key_set() - dropped).remove_backend(c10::BackendComponent::PrivateUse1Bit) |
        DispatchKeySet(c10::BackendComponent::CPUBit);
  }

  void use_storage(const c10::Storage& storage) {
    if (storage_.unsafeGetStorageImpl() != storage.unsafeGetStorageImpl()) {
      storage_ = storage;
    }
  }
};

// The context of a lent storage's data is the card storage, borrowed during the call and owned after it.
void borrowed(void*) {}
void owned(void* card_storage) {
  c10::raw::intrusive_ptr::decref(static_cast<c10::StorageImpl*>(card_storage));
}

void borrow(c10::StorageImpl& host, c10::StorageImpl& card, bool written) {
  void* data = written ? card.mutable_data() : const_cast<void*>(card.data());
  host.set_data_ptr_noswap({data, &card, borrowed, c10::kCPU});
  host.set_nbytes(card.nbytes());
  host.set_resizable(card.resizable());
}

c10::StorageImpl* lender_of(const c10::Storage& host) {
  const c10::DataPtr& data = host.data_ptr();
  const bool lent = data.get_deleter() == borrowed || data.get_deleter() == owned;
  return lent ? static_cast<c10::StorageImpl*>(data.get_context()) : nullptr;
}

c10::Storage new_storage(c10::DataPtr data, size_t bytes, c10::Allocator* allocator) {
  return {c10::Storage::use_byte_size_t(), bytes, std::move(data), allocator, /*resizable=*/true};
}

size_t bytes_spanned(const c10::TensorImpl& tensor) {
  if (tensor.numel() == 0 || tensor.is_contiguous()) {
    return tensor.numel() * tensor.itemsize();
  }
  const auto sizes = tensor.sizes(), strides = tensor.strides();
  int64_t last = 0;
  for (size_t dim = 0; dim < sizes.size(); ++dim) {
    last += (sizes[dim] - 1) * strides[dim];
  }
  return (last + 1) * tensor.itemsize();
}

// A storage can be shrunk under its tensors, as FSDP does, and a kernel would then run off its end.
void check_memory(const c10::TensorImpl& tensor, const Parameter& parameter) {
  const size_t spanned = bytes_spanned(tensor);
  if (spanned == 0 || tensor._is_zerotensor()) {
    return;
  }
  const c10::Storage& storage = tensor.unsafe_storage();
  const size_t start = tensor.storage_offset() * tensor.itemsize();
  TORCH_CHECK(
      storage.data() && start + spanned <= storage.nbytes(), "Argument '", parameter.name, "' of size ", tensor.sizes(),
      " reaches past its storage, which holds ", storage.nbytes(), " bytes: the storage was freed or shrunk.");
  const size_t bytes = tensor.numel() * tensor.itemsize();
  if (parameter.written && !host_can_hold(bytes, static_cast<const char*>(storage.data()) + start)) {
    host_out_of_memory(bytes);
  }
}

void copy_view_of(const at::Tensor& source, const at::Tensor& target) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
  target._set_conj(source.is_conj());
  target._set_neg(source.is_neg());
}

at::SparseTensorImpl& sparse(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

void fill_sparse(const at::Tensor& target, const at::Tensor& like, const at::Tensor& indices, const at::Tensor& values) {
  const at::SparseTensorImpl& source = sparse(like);
  sparse(target).raw_resize_(source.sparse_dim(), source.dense_dim(), source.sizes());
  sparse(target).set_indices_and_values_unsafe(indices, values);
  sparse(target).set_coalesced(source.coalesced());
}

at::Tensor view_on(c10::Storage storage, DispatchKey key, const at::Tensor& like) {
  at::Tensor view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), DispatchKeySet(key), like.dtype());
  copy_view_of(like, view);
  return view;
}

c10::DataPtr owning_alias(c10::Storage card) {
  void* data = card.mutable_data();
  return {data, card.unsafeReleaseStorageImpl(), owned, c10::kCPU};
}

} // namespace

at::Tensor host_alias(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.is_privateuseone() && tensor.has_storage(), "Expected a dense npu tensor, not ", tensor.toString());
  check_memory(*tensor.unsafeGetTensorImpl(), {.name = "tensor"});
  c10::Storage storage(c10::Storage::use_byte_size_t(), tensor.storage().nbytes(), owning_alias(tensor.storage()));
  return view_on(std::move(storage), DispatchKey::CPU, tensor);
}

at::Tensor card_alias(const at::Tensor& tensor, c10::DeviceIndex card) {
  TORCH_CHECK(tensor.is_cpu() && tensor.has_storage(), "Expected a dense CPU tensor, not ", tensor.toString());
  const c10::Storage& host = tensor.storage();
  if (!lender_of(host)) {
    c10::DataPtr data = adopt(host.mutable_data_ptr(), host.nbytes(), checked_card(card));
    host.set_data_ptr_noswap(owning_alias(new_storage(std::move(data), host.nbytes(), card_allocator())));
  }
  return view_on(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(lender_of(host)), DispatchKey::PrivateUse1, tensor);
}

struct HostCall::Loan {
  c10::Storage storage = new_storage({nullptr, c10::kCPU}, 0, c10::GetCPUAllocator());
  at::Tensor alias = at::detail::make_tensor<Alias>(storage);
  at::Tensor sparse_alias; // stands in for `alias` when the source is sparse
  c10::TensorImpl* source = nullptr;
  c10::StorageImpl* source_storage = nullptr;
  Loan* storage_owner = this; // an earlier loan, if the two sources share a storage
  bool written = false;

  Alias& impl() const {
    return *static_cast<Alias*>(alias.unsafeGetTensorImpl());
  }
  at::Tensor source_tensor() const {
    return at::Tensor(c10::intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>::reclaim_copy(source));
  }
};

// A stack, since a kernel can call operators on the card again.
struct HostCall::Loans {
  std::vector<std::unique_ptr<Loan>> all;
  size_t used = 0;

  static Loans& of_this_thread() {
    thread_local Loans loans;
    return loans;
  }
};

HostCall::HostCall(const char* operator_name)
    : operator_name_(operator_name), loans_(Loans::of_this_thread()), first_loan_(loans_.used), plain_cpu_(kAboveKernels) {}

HostCall::~HostCall() {
  while (loans_.used > first_loan_) {
    std::unique_ptr<Loan>& loan = loans_.all[--loans_.used];
    loan->sparse_alias.reset();
    if (loan->alias.use_count() == 1) {
      loan->impl().use_storage(loan->storage);
      if (loan->storage.use_count() == 2) {
        loan->storage.set_data_ptr_noswap({nullptr, c10::kCPU});
        continue;
      }
    }
    // The kernel kept the alias, which from now on keeps the card's memory alive.
    if (loan->storage.mutable_data_ptr().compare_exchange_deleter(borrowed, owned)) {
      c10::raw::intrusive_ptr::incref(loan->source_storage);
    }
    loan = std::make_unique<Loan>();
  }
  if (first_loan_ == 0 && loans_.all.size() > kLoansKept) {
    loans_.all.resize(kLoansKept);
  }
}

const at::Tensor& HostCall::lend(const at::Tensor& tensor, const Parameter& parameter) {
  if (!tensor.defined()) {
    return tensor;
  }
  const c10::Device device = tensor.device();
  const Placement placement = parameter.placement;
  const bool anywhere =
      placement == Placement::kAnywhere || (placement == Placement::kCardOrAnyScalar && tensor.dim() == 0);
  if (device.type() != kNpu) {
    writes_to_host_ |= parameter.written && placement == Placement::kCardOrHost;
    const bool host_is_fine = placement == Placement::kCardOrHost || (tensor.dim() == 0 && !parameter.written);
    if (!anywhere && !(device.is_cpu() && host_is_fine) && !stranger_name_) {
      stranger_name_ = parameter.name;
      stranger_device_ = device;
    }
    return tensor;
  }
  if (device.index() != card_ && (card_ < 0 || !anywhere)) {
    use_card(device.index(), parameter.name);
  }
  writes_ |= parameter.written;
  dtypes_ |= uint64_t{1} << static_cast<int>(tensor.scalar_type());
  return tensor.is_sparse() ? lend_sparse(tensor, parameter) : lend_dense(tensor, parameter);
}

void HostCall::use_card(c10::DeviceIndex card, const char* parameter_name) {
  card = checked_card(card);
  if (card_ >= 0 && card != card_) {
    refuse_device({kNpu, card}, parameter_name);
  } else {
    card_ = card;
  }
}

void HostCall::check_devices() {
  if (card_ < 0) {
    card_ = checked_card(-1);
  }
  if (stranger_name_ && !writes_to_host_) {
    refuse_device(stranger_device_, stranger_name_);
  }
}

void HostCall::refuse_device(c10::Device other, const char* parameter_name) const {
  const std::string detail = c10::str(
      "Expected all tensors to be on the same device, but found at least two devices, ", c10::Device(kNpu, card_),
      " and ", other, "! (when checking argument '", parameter_name, "' of ", operator_name_, ")");
  TORCH_CHECK(other.is_cpu() || other.type() == kNpu, detail); // only these can be computed on anyway
  refuse("device-mismatch", operator_name_, detail);
}

HostCall::Loan& HostCall::next_loan() {
  if (loans_.used == loans_.all.size()) {
    loans_.all.push_back(std::make_unique<Loan>());
  }
  return *loans_.all[loans_.used++];
}

const at::Tensor& HostCall::lend_dense(const at::Tensor& tensor, const Parameter& parameter) {
  c10::TensorImpl* source = tensor.unsafeGetTensorImpl();
  c10::StorageImpl* source_storage = source->unsafe_storage().unsafeGetStorageImpl();
  TORCH_CHECK_NOT_IMPLEMENTED(
      source_storage && !source->is_nested(), operator_name_, " is not supported on the NPU for a tensor of type ",
      tensor.toString());
  check_memory(*source, parameter);
  has_rearranged_ |= is_rearranged(tensor);

  // Kernels find overlap by comparing tensors and storages, so aliases share exactly as their sources do.
  Loan* storage_owner = nullptr;
  const size_t end = parameter.in_list ? std::min(loans_.used, first_loan_ + kLoansSearchedFromList) : loans_.used;
  for (size_t index = first_loan_; index < end; ++index) {
    Loan& earlier = *loans_.all[index];
    if (earlier.source_storage != source_storage) {
      continue;
    }
    storage_owner = earlier.storage_owner;
    if (earlier.source == source) {
      earlier.written |= parameter.written;
      return earlier.alias;
    }
  }
  Loan& loan = next_loan();
  loan.source = source;
  loan.source_storage = source_storage;
  loan.storage_owner = storage_owner ? storage_owner : &loan;
  loan.written = parameter.written;
  if (storage_owner) {
    loan.impl().use_storage(storage_owner->storage);
  } else {
    borrow(*loan.storage.unsafeGetStorageImpl(), *source_storage, parameter.written);
  }
  loan.impl().mirror(*source);
  return loan.alias;
}

const at::Tensor& HostCall::lend_sparse(const at::Tensor& tensor, const Parameter& parameter) {
  const at::Tensor& indices = lend_dense(sparse(tensor).indices(), parameter);
  const at::Tensor& values = lend_dense(sparse(tensor).values(), parameter);
  Loan& loan = next_loan();
  loan.source = tensor.unsafeGetTensorImpl();
  loan.source_storage = nullptr;
  loan.written = parameter.written;
  loan.sparse_alias = at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(DispatchKey::SparseCPU), tensor.dtype());
  fill_sparse(loan.sparse_alias, tensor, indices, values);
  return loan.sparse_alias;
}

void HostCall::make_resized_contiguous() {
  for (size_t index = first_loan_; writes_ && index < loans_.used; ++index) {
    const Loan& loan = *loans_.all[index];
    if (loan.written && loan.source_storage && loan.alias.sizes() != loan.source->sizes() && !loan.alias.is_contiguous()) {
      const at::Tensor values = loan.alias.contiguous();
      loan.impl().set_sizes_contiguous(values.sizes());
      loan.alias.copy_(values);
      mark_rearranged(loan.source_tensor());
    }
  }
}

void HostCall::write_back() {
  if (!writes_) {
    return;
  }
  const size_t end = loans_.used;
  for (size_t index = first_loan_; index < end; ++index) {
    if (Loan& loan = *loans_.all[index]; loan.written && !loan.sparse_alias.defined()) {
      write_back_dense(loan);
    }
  }
  for (size_t index = first_loan_; index < end; ++index) {
    if (Loan& loan = *loans_.all[index]; loan.written && loan.sparse_alias.defined()) {
      const at::SparseTensorImpl& result = sparse(loan.sparse_alias);
      fill_sparse(loan.source_tensor(), loan.sparse_alias, take(result.indices()), take(result.values()));
    }
  }
}

void HostCall::write_back_dense(Loan& loan) {
  const c10::Storage& storage = loan.impl().unsafe_storage();
  if (storage.unsafeGetStorageImpl() != loan.storage_owner->storage.unsafeGetStorageImpl()) {
    loan.source->set_storage_keep_dtype(take_storage(storage, storage.use_count() == 1));
  } else if (!lender_of(storage)) { // resized: every view of the card storage has to follow
    c10::StorageImpl& target = *loan.source_storage;
    target.set_data_ptr_noswap(adopt(storage.mutable_data_ptr(), storage.nbytes(), target.device().index()));
    target.set_nbytes(storage.nbytes());
    borrow(*storage.unsafeGetStorageImpl(), target, true);
  }
  const Alias& alias = loan.impl();
  const c10::TensorImpl& source = *loan.source;
  if (alias.sizes() != source.sizes() || alias.strides() != source.strides() ||
      alias.storage_offset() != source.storage_offset() || alias.is_conj() != source.is_conj() ||
      alias.is_neg() != source.is_neg()) {
    copy_view_of(loan.alias, loan.source_tensor());
  }
}

at::Tensor HostCall::take(at::Tensor result) {
  if (!result.defined() || !result.is_cpu()) {
    return result;
  }
  if (result.is_sparse()) {
    return take_sparse(result);
  }
  c10::TensorImpl* impl = result.unsafeGetTensorImpl();
  TORCH_CHECK_NOT_IMPLEMENTED(
      impl->has_storage() && !impl->is_quantized() && !impl->is_nested(), operator_name_,
      " is not supported on the NPU: the device holds plain dense and sparse COO tensors only, "
      "not quantised, nested, compressed or MKLDNN ones.");
  const c10::Storage& storage = impl->unsafe_storage();
  const bool lent = lender_of(storage);
  for (size_t index = first_loan_; index < loans_.used && (lent || writes_); ++index) {
    if (const Loan& loan = *loans_.all[index]; loan.alias.is_same(result)) {
      return loan.source_tensor();
    }
  }
  if (!lent && impl->dim() == 0 && storage.nbytes() > impl->itemsize()) {
    return take(result.clone()); // the CPU reduces some losses in place, and the card keeps only the number
  }
  const bool exclusive = result.use_count() == 1 && storage.use_count() == 1;
  c10::Storage moved = take_storage(storage, exclusive);
  if (exclusive) {
    impl->_change_backend_component_keys(moved.device());
    impl->set_storage_keep_dtype(std::move(moved));
    return result;
  }
  return view_on(std::move(moved), DispatchKey::PrivateUse1, result);
}

at::Tensor HostCall::take_sparse(const at::Tensor& result) {
  for (size_t index = first_loan_; index < loans_.used; ++index) {
    if (const Loan& loan = *loans_.all[index]; loan.sparse_alias.is_same(result)) {
      return loan.source_tensor();
    }
  }
  const c10::DeviceGuard guard(c10::Device(kNpu, card_));
  at::Tensor moved =
      at::detail::make_tensor<at::SparseTensorImpl>(DispatchKeySet(DispatchKey::SparsePrivateUse1), result.dtype());
  fill_sparse(moved, result, take(sparse(result).indices()), take(sparse(result).values()));
  return moved;
}

// With `exclusive`, nothing else refers to `storage`, and it becomes the card's in place.
c10::Storage HostCall::take_storage(const c10::Storage& storage, bool exclusive) {
  if (c10::StorageImpl* lender = lender_of(storage)) {
    return c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(lender);
  }
  const size_t bytes = storage.nbytes();
  if (exclusive && storage.resizable()) {
    storage.set_data_ptr_noswap(adopt(storage.mutable_data_ptr(), bytes, card_));
    storage.unsafeGetStorageImpl()->set_allocator(card_allocator());
    return storage;
  }
  c10::Storage copy = new_storage(allocate_on(card_, bytes), bytes, card_allocator());
  if (bytes) {
    storage.data() ? std::memcpy(copy.mutable_data(), storage.data(), bytes) : std::memset(copy.mutable_data(), 0, bytes);
  }
  return copy;
}

} // namespace drynpu

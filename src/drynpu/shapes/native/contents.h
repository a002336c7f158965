// What each allocation of the host holds. A card's tensors live in host memory, so this covers them too.
#pragma once

#include <ATen/core/Tensor.h>

namespace drynpu::shapes {

enum class Content : uint8_t {
  kTrue,
  kMadeUp, // it has data, which was computed from something hollow
  kHollow, // untouched zero pages, which stand for one value in every element
};

struct State {
  Content content = Content::kTrue;
  double value = 0; // of a hollow one
  bool holds_floats = false; // even where this tensor views them as bytes

  bool is_hollow() const {
    return content == Content::kHollow;
  }
};

// Floating-point tensors of this many bytes are hollow.
inline size_t hollow_from = 0;

void install_allocator();

State state_of(const at::Tensor& tensor);
// For all of its storage. Memory that is not torch's own, such as NumPy's, stays true.
void set_state(const at::Tensor& tensor, Content content, double value = 0);

inline bool is_inexact(at::ScalarType dtype) {
  return at::isFloatingType(dtype) || at::isComplexType(dtype);
}

inline size_t bytes_of(const at::Tensor& tensor) {
  return tensor.numel() * tensor.itemsize();
}

// A handle on a storage's state, as if it held this dtype. It is no tensor to compute with.
inline at::Tensor all_of(c10::Storage storage, at::ScalarType dtype) {
  return at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), c10::scalarTypeToTypeMeta(dtype));
}

inline bool covers_storage(const at::Tensor& tensor) {
  return bytes_of(tensor) >= tensor.storage().nbytes();
}

} // namespace drynpu::shapes

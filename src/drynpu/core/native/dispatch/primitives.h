// The few operators that cannot be a CPU kernel on aliases, because they create or cross devices.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace drynpu::primitives {

// The card fills new memory only once `fill_uninitialized_memory` has been set, though torch's default is true.
inline bool fill_was_asked_for = false;

at::Tensor empty(
    c10::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout> layout,
    std::optional<at::Device> device, std::optional<bool> pin_memory, std::optional<at::MemoryFormat> memory_format);
at::Tensor empty_strided(
    c10::IntArrayRef size, c10::IntArrayRef stride, std::optional<at::ScalarType> dtype,
    std::optional<at::Layout> layout, std::optional<at::Device> device, std::optional<bool> pin_memory);
const at::Tensor& resize_(const at::Tensor& self, c10::IntArrayRef size, std::optional<at::MemoryFormat> memory_format);
at::Tensor& copy_(at::Tensor& self, const at::Tensor& source, bool non_blocking);
at::Tensor& set_empty_(at::Tensor& self);
at::Tensor lazy_clone(const at::Tensor& self);
bool can_swap_data(const at::Tensor& self, const at::Tensor& other);
bool mask_suits_nesting(const at::Tensor& source, const at::Tensor& mask);
void record_stream(at::Tensor& self, at::Stream stream);

// Runs a CPU kernel that works on any device on the card's tensors themselves, with their card current.
template <c10::DispatchKey host_key>
void run_in_place(const c10::OperatorHandle& op, c10::Stack* stack);

} // namespace drynpu::primitives

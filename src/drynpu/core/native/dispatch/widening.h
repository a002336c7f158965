// Half-precision matrix work, computed in float32 and rounded once, as the card's cube unit accumulates.
// On a host with no half-precision instructions, torch's own kernels for it are 5 to 80 times slower.
#pragma once

#include <ATen/core/ivalue.h>

#include <span>

namespace drynpu {

enum class MatrixWork : uint8_t { kNone, kProduct, kProductPlusBias, kConvolution, kAttention };

MatrixWork matrix_work_of(const c10::FunctionSchema& schema);
void set_widened(at::ScalarType dtype);
bool is_widened(at::ScalarType dtype);

// The arguments' dtype, if converting them to float32 pays.
std::optional<at::ScalarType> dtype_to_widen(MatrixWork work, std::span<const c10::IValue> arguments);
void widen(at::ScalarType dtype, std::span<c10::IValue> arguments);
void narrow_results(MatrixWork work, at::ScalarType dtype, std::span<c10::IValue> results);

} // namespace drynpu

// The inner loops, one set per instruction set. Every set performs the same operations on each value in the
// same order, so all give the same bits: vectors only ever run across independent outputs.
#pragma once

#include <c10/core/ScalarType.h>

namespace drynpu {

// C = A B in float32. Each element is one chain of fused multiply-adds, from zero, in the order of `depth`.
struct Product {
  int64_t rows, columns, depth;
  const float* a; // rows are contiguous
  int64_t a_stride;
  const void* b; // one of its two strides is 1
  c10::ScalarType b_type;
  int64_t b_depth_stride, b_column_stride;
  float* c;
  int64_t c_stride;
};

struct Simd {
  const char* name;
  void (*multiply)(const Product&);
  // Replaces scores by exp(score * scale + mask - max), and returns max. `mask` may be null.
  float (*exponentiate)(float* scores, const float* mask, int64_t count, float scale);
};

// The best set that torch would use here; ATEN_CPU_CAPABILITY lowers it.
const Simd& simd();

} // namespace drynpu

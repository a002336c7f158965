#include "simd.h"

#include <ATen/Version.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#define DRYNPU_PRAGMA(text) _Pragma(#text)
#ifdef __clang__
#define DRYNPU_TARGET(features) DRYNPU_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define DRYNPU_END_TARGET DRYNPU_PRAGMA(clang attribute pop)
#else
#define DRYNPU_TARGET(features) DRYNPU_PRAGMA(GCC push_options) DRYNPU_PRAGMA(GCC target(features))
#define DRYNPU_END_TARGET DRYNPU_PRAGMA(GCC pop_options)
#endif

namespace drynpu {

namespace portable {
#define DRYNPU_LANES 4
#include "simd_body.h"
} // namespace portable

#ifdef __x86_64__
DRYNPU_TARGET("avx2,fma,f16c")
namespace avx2 {
#define DRYNPU_LANES 8
#include "simd_body.h"
} // namespace avx2
DRYNPU_END_TARGET

DRYNPU_TARGET("avx512f,avx512vl,avx512dq,avx2,fma,f16c")
namespace avx512 {
#define DRYNPU_LANES 16
#include "simd_body.h"
} // namespace avx512
DRYNPU_END_TARGET
#endif

const Simd& simd() {
  static const Simd chosen = []() -> Simd {
#ifdef __x86_64__
    const std::string capability = at::get_cpu_capability();
    if (capability == "AVX512") {
      return {"AVX-512", avx512::multiply, avx512::exponentiate};
    }
    if (capability == "AVX2") {
      return {"AVX2", avx2::multiply, avx2::exponentiate};
    }
#endif
    return {"portable", portable::multiply, portable::exponentiate};
  }();
  return chosen;
}

} // namespace drynpu

// Included by simd.cpp once per instruction set, with DRYNPU_LANES floats to a vector.

constexpr int kLanes = DRYNPU_LANES;
typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef int32_t Integers __attribute__((vector_size(4 * kLanes)));

constexpr int kTileRows = kLanes == 16 ? 8 : 6; // as many sums as the registers hold
constexpr int kTileColumns = 2 * kLanes;
constexpr int kPanelDepth = 256; // a packed panel of B stays in the second-level cache
constexpr int kPanelColumns = 128;
constexpr int kStreamedRows = 16; // up to here, reading B once matters more than packing it
constexpr int kStreamedDepth = 8;

inline Vector load(const float* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) {
  std::memcpy(to, &vector, sizeof vector);
}

inline Vector splat(float value) {
  return value - Vector{};
}

inline Vector fused(Vector a, Vector b, Vector c) {
#if DRYNPU_LANES == 16
  return _mm512_fmadd_ps(a, b, c);
#elif DRYNPU_LANES == 8
  return _mm256_fmadd_ps(a, b, c);
#else
  return Vector{std::fma(a[0], b[0], c[0]), std::fma(a[1], b[1], c[1]), std::fma(a[2], b[2], c[2]), std::fma(a[3], b[3], c[3])};
#endif
}

#if DRYNPU_LANES > 4
inline __m256 load8(const float* from) {
  return _mm256_loadu_ps(from);
}
inline __m256 load8(const c10::Half* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}
inline __m256 load8(const c10::BFloat16* from) {
  const __m256i wide = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
  return _mm256_castsi256_ps(_mm256_slli_epi32(wide, 16));
}

// Eight values from each of eight lines, as eight vectors that run across the lines.
template <class T>
__attribute__((always_inline)) inline void load_transposed(const T* from, int64_t stride, __m256 (&out)[8]) {
  __m256 pairs[8], quads[8];
#pragma GCC unroll 4
  for (int i = 0; i < 8; i += 2) {
    const __m256 even = load8(from + i * stride), odd = load8(from + (i + 1) * stride);
    pairs[i] = _mm256_unpacklo_ps(even, odd);
    pairs[i + 1] = _mm256_unpackhi_ps(even, odd);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    const int first = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    quads[2 * i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xEE);
  }
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) {
    out[i] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x20);
    out[i + 4] = _mm256_permute2f128_ps(quads[i], quads[i + 4], 0x31);
  }
}
#endif

// Copies `width` columns of B as float32 rows of kTileColumns, padded with zeros.
template <class T>
void pack(const Product& p, const T* b, int64_t depth, int64_t width, float* packed) {
  int64_t done = 0;
#if DRYNPU_LANES > 4
  if (width == kTileColumns && p.b_column_stride == 1) {
    for (; done < depth; ++done) {
      for (int j = 0; j < kTileColumns; j += 8) {
        _mm256_storeu_ps(packed + done * kTileColumns + j, load8(b + done * p.b_depth_stride + j));
      }
    }
  } else if (width == kTileColumns) {
    done = depth / 8 * 8;
    for (int j = 0; j < kTileColumns; j += 8) {
      for (int64_t k = 0; k < done; k += 8) {
        __m256 lines[8];
        load_transposed(b + j * p.b_column_stride + k, p.b_column_stride, lines);
#pragma GCC unroll 8
        for (int i = 0; i < 8; ++i) {
          _mm256_storeu_ps(packed + (k + i) * kTileColumns + j, lines[i]);
        }
      }
    }
  }
#endif
  std::fill(packed + done * kTileColumns, packed + depth * kTileColumns, 0.0f);
  for (int64_t k = done; k < depth; ++k) {
    for (int64_t j = 0; j < width; ++j) {
      packed[k * kTileColumns + j] = static_cast<float>(b[k * p.b_depth_stride + j * p.b_column_stride]);
    }
  }
}

struct Tile {
  const float* a;
  int64_t a_stride;
  const float* b;
  int64_t b_stride;
  float* c;
  int64_t c_stride;
  int64_t depth;
  bool continues; // C holds the chains so far
};

template <int Rows>
__attribute__((always_inline)) inline void multiply_tile(const Tile& t) {
  Vector left[Rows], right[Rows];
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    left[i] = t.continues ? load(t.c + i * t.c_stride) : Vector{};
    right[i] = t.continues ? load(t.c + i * t.c_stride + kLanes) : Vector{};
  }
  const float* b = t.b;
  for (int64_t k = 0; k < t.depth; ++k, b += t.b_stride) {
    const Vector b_left = load(b), b_right = load(b + kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < Rows; ++i) {
      const Vector a = splat(t.a[i * t.a_stride + k]);
      left[i] = fused(a, b_left, left[i]);
      right[i] = fused(a, b_right, right[i]);
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < Rows; ++i) {
    store(t.c + i * t.c_stride, left[i]);
    store(t.c + i * t.c_stride + kLanes, right[i]);
  }
}

// A line of tiles: `count` of them, each `b_step` further in B.
template <int Rows = kTileRows>
void multiply_tiles(int64_t rows, Tile tile, int64_t count, int64_t b_step) {
  if constexpr (Rows > 1) {
    if (rows < Rows) {
      return multiply_tiles<Rows - 1>(rows, tile, count, b_step);
    }
  }
  for (; count > 0; --count, tile.b += b_step, tile.c += kTileColumns) {
    multiply_tile<Rows>(tile);
  }
}

// The last columns, too few for a tile, go through a buffer.
inline void multiply_edge(int64_t rows, Tile tile, int64_t width) {
  float buffer[kTileRows * kTileColumns] = {};
  float* const c = std::exchange(tile.c, buffer);
  const int64_t c_stride = std::exchange(tile.c_stride, kTileColumns);
  for (int64_t i = 0; i < rows && tile.continues; ++i) {
    std::memcpy(buffer + i * kTileColumns, c + i * c_stride, width * sizeof(float));
  }
  multiply_tiles(rows, tile, 1, 0);
  for (int64_t i = 0; i < rows; ++i) {
    std::memcpy(c + i * c_stride, buffer + i * kTileColumns, width * sizeof(float));
  }
}

template <class T>
void multiply_packed(const Product& p, int64_t first_column, float* panel) {
  // Few rows do not pay for a wide panel, and B is then best read along its lines.
  const bool few_rows = p.rows <= kStreamedRows;
  const bool along_depth = p.b_column_stride != 1;
  const int64_t panel_columns = !few_rows ? kPanelColumns : along_depth ? kTileColumns : 4 * kPanelColumns;
  const int64_t panel_depth = few_rows && !along_depth ? 2 * kStreamedDepth : kPanelDepth;
  for (int64_t n = first_column; n < p.columns; n += panel_columns) {
    const int64_t width = std::min(panel_columns, p.columns - n), whole = width / kTileColumns;
    for (int64_t k = 0; k < p.depth; k += panel_depth) {
      const int64_t depth = std::min(panel_depth, p.depth - k);
      for (int64_t j = 0; j < width; j += kTileColumns) {
        const T* b = static_cast<const T*>(p.b) + k * p.b_depth_stride + (n + j) * p.b_column_stride;
        pack(p, b, depth, std::min<int64_t>(kTileColumns, width - j), panel + j * depth);
      }
      for (int64_t m = 0; m < p.rows; m += kTileRows) {
        const int64_t rows = std::min<int64_t>(kTileRows, p.rows - m);
        Tile tile{p.a + m * p.a_stride + k, p.a_stride, panel, kTileColumns, p.c + m * p.c_stride + n, p.c_stride, depth, k > 0};
        multiply_tiles(rows, tile, whole, depth * kTileColumns);
        if (width % kTileColumns) {
          tile.b += whole * depth * kTileColumns;
          tile.c += whole * kTileColumns;
          multiply_edge(rows, tile, width % kTileColumns);
        }
      }
    }
  }
}

// Few rows, and float32 B with contiguous rows: B is read in place, once. Returns the columns done.
inline int64_t multiply_streamed(const Product& p) {
  const int64_t whole = p.columns / kTileColumns;
  for (int64_t k = 0; k < p.depth; k += kStreamedDepth) {
    const float* b = static_cast<const float*>(p.b) + k * p.b_depth_stride;
    const int64_t depth = std::min<int64_t>(kStreamedDepth, p.depth - k);
    for (int64_t m = 0; m < p.rows; m += kTileRows) {
      const Tile tile{p.a + m * p.a_stride + k, p.a_stride, b, p.b_depth_stride, p.c + m * p.c_stride, p.c_stride, depth, k > 0};
      multiply_tiles(p.rows - m, tile, whole, kTileColumns);
    }
  }
  return whole * kTileColumns;
}

#if DRYNPU_LANES > 4
// One or two rows against a linear layer's weights, transposed in registers. Returns the columns done.
template <int Rows, class T>
int64_t multiply_transposing(const Product& p) {
  constexpr int kGroups = 2; // independent chains, to hide the latency of each
  const int64_t columns = p.columns / (8 * kGroups) * (8 * kGroups), stride = p.b_column_stride;
  for (int64_t n = 0; n < columns; n += 8 * kGroups) {
    __m256 sums[kGroups][Rows] = {};
    for (int64_t k = 0; k < p.depth; k += 8) {
#pragma GCC unroll 2
      for (int group = 0; group < kGroups; ++group) {
        __m256 lines[8];
        load_transposed(static_cast<const T*>(p.b) + (n + 8 * group) * stride + k, stride, lines);
#pragma GCC unroll 16
        for (int step = 0; step < 8 * Rows; ++step) {
          const int i = step % Rows, line = step / Rows;
          sums[group][i] = _mm256_fmadd_ps(_mm256_set1_ps(p.a[i * p.a_stride + k + line]), lines[line], sums[group][i]);
        }
      }
      // Sixteen short lines defeat the hardware's prefetcher. The next sixteen follow them in memory.
      const char* ahead = reinterpret_cast<const char*>(static_cast<const T*>(p.b) + (n + 16) * stride + k * 16);
#pragma GCC unroll 8
      for (size_t offset = 0; offset < 128 * sizeof(T); offset += 64) {
        __builtin_prefetch(ahead + offset, 0, 2);
      }
    }
    for (int step = 0; step < kGroups * Rows; ++step) {
      _mm256_storeu_ps(p.c + step % Rows * p.c_stride + n + step / Rows * 8, sums[step / Rows][step % Rows]);
    }
  }
  return columns;
}
#endif

template <class T>
void multiply_typed(const Product& p) {
  int64_t done = 0;
  if (std::is_same_v<T, float> && p.b_column_stride == 1 && p.rows <= kStreamedRows) {
    done = multiply_streamed(p);
  }
#if DRYNPU_LANES > 4
  if (p.b_column_stride != 1 && p.rows <= 2 && p.depth % 8 == 0) {
    done = p.rows == 1 ? multiply_transposing<1, T>(p) : multiply_transposing<2, T>(p);
  }
#endif
  struct alignas(64) Panel {
    float values[kPanelDepth * kPanelColumns];
  };
  thread_local const std::unique_ptr<Panel> panel(new Panel);
  multiply_packed<T>(p, done, panel->values);
}

void multiply(const Product& p) {
  switch (p.b_type) {
    case c10::kHalf:
      return multiply_typed<c10::Half>(p);
    case c10::kBFloat16:
      return multiply_typed<c10::BFloat16>(p);
    default:
      return multiply_typed<float>(p);
  }
}

// exp(x) for x <= 0, to about one unit in the last place: 2^n times a Taylor polynomial of the rest.
inline Vector exp_of_negative(Vector x) {
  const Vector shifter = splat(12582912.0f); // adding 1.5 * 2^23 rounds to an integer
  const Vector shifted = fused(x, splat(1.44269504f), shifter), n = shifted - shifter;
  const Vector rest = fused(n, splat(2.12194440e-4f), fused(n, splat(-0.693359375f), x));
  Vector sum = splat(1.0f / 5040);
  for (const float coefficient : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    sum = fused(sum, rest, splat(coefficient));
  }
  const Vector power = (Vector)((((Integers)shifted & 0x1FF) + 127) << 23);
  return (Vector)((Integers)(sum * power) & ~(x < splat(-87.0f)));
}

// `scores` has room for `count` rounded up to 16.
float exponentiate(float* scores, const float* mask, int64_t count, float scale) {
  const int64_t whole = count / kLanes * kLanes, padded = (count + kLanes - 1) / kLanes * kLanes;
  for (int64_t j = 0; j < whole; j += kLanes) {
    store(scores + j, load(scores + j) * splat(scale) + (mask ? load(mask + j) : Vector{}));
  }
  for (int64_t j = whole; j < padded; ++j) {
    scores[j] = j < count ? scores[j] * scale + (mask ? mask[j] : 0.0f) : -INFINITY;
  }
  Vector tops = splat(-INFINITY);
  for (int64_t j = 0; j < padded; j += kLanes) {
    const Vector values = load(scores + j);
    tops = values > tops ? values : tops;
  }
  float top = -INFINITY;
  for (int lane = 0; lane < kLanes; ++lane) {
    top = tops[lane] > top ? tops[lane] : top;
  }
  top = top == -INFINITY ? 0.0f : top; // every key is masked
  for (int64_t j = 0; j < padded; j += kLanes) {
    store(scores + j, exp_of_negative(load(scores + j) - splat(top)));
  }
  return top;
}

#undef DRYNPU_LANES

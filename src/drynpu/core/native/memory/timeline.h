// A card's memory over time, in a fixed space that the launcher reads: when it is full, spans double.
#pragma once

#include <algorithm>
#include <cstdint>
#include <ctime>

namespace drynpu {

// findings/merge.py and machine/usage.py read this layout.
struct Timeline {
  struct Span {
    int64_t most_allocated, last_allocated, reserved; // nothing happened in a span whose `reserved` is 0
  };
  static constexpr int kSpans = 512;

  int64_t start_ns, span_ns, peak_allocated, peak_reserved;
  Span spans[kSpans];
  int64_t reserved_now;

  void note(int64_t allocated, int64_t reserved) {
    const int64_t now = now_ns();
    if (start_ns == 0) {
      start_ns = now;
      span_ns = int64_t{1} << 22;
    }
    while (now - start_ns >= span_ns * kSpans) {
      widen();
    }
    Span& span = spans[(now - start_ns) >> __builtin_ctzll(span_ns)];
    span = {std::max(span.most_allocated, allocated), allocated, std::max({span.reserved, reserved, int64_t{1}})};
    peak_allocated = std::max(peak_allocated, allocated);
    peak_reserved = std::max(peak_reserved, reserved);
  }

  static int64_t now_ns() {
    timespec time;
#ifdef CLOCK_MONOTONIC_COARSE
    clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
#else
    clock_gettime(CLOCK_MONOTONIC, &time);
#endif
    return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
  }

 private:
  void widen() {
    for (int index = 0; index < kSpans / 2; ++index) {
      const Span first = spans[2 * index], second = spans[2 * index + 1];
      spans[index] = {
          std::max(first.most_allocated, second.most_allocated), (second.reserved ? second : first).last_allocated,
          std::max(first.reserved, second.reserved)};
    }
    std::fill(spans + kSpans / 2, spans + kSpans, Span{});
    span_ns *= 2;
  }
};

} // namespace drynpu

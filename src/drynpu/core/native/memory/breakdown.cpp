#include "memory/breakdown.h"

#include <pthread.h>
#include <torch/library.h>

#include "memory/timeline.h"
#include "python_calls.h"
#include "streams/cards.h"

namespace drynpu {
namespace {

// Finding the line takes microseconds. Once the peak has stood for this many blocks, only large ones are worth it.
constexpr int64_t kLinesAfterPeak = 10'000;
constexpr size_t kAlwaysLocatedFrom = 1 << 20;

// A mapped file, which findings/fit.py reads.
struct Sheet {
  static constexpr int kSpans = 256, kLines = 1024;
  struct Moment {
    int64_t serial, total, parts[kParts]; // the total is of blocks, and the parts are of requests

    void move(const Holding& holding, int part) {
      if (holding.born <= serial) {
        parts[holding.origin.part] -= holding.requested;
        parts[part] += holding.requested;
      }
    }
  };
  struct Span {
    Moment most, last;
  };
  // `at_peak` holds if the line has changed since the peak, and `now` if not.
  struct Line {
    int64_t now, at_peak, changed_after;
  };

  int64_t start_ns, span_ns, needed_when_refused;
  Moment now, peak;
  Span spans[kSpans];
  Line lines[kLines];

  Span& current_span() {
    const int64_t time = Timeline::now_ns();
    if (start_ns == 0) {
      start_ns = time, span_ns = int64_t{1} << 22;
    }
    for (; time - start_ns >= span_ns * kSpans; span_ns *= 2) {
      for (int index = 0; index < kSpans / 2; ++index) {
        const Span first = spans[2 * index], second = spans[2 * index + 1];
        spans[index] = {(second.most.total > first.most.total ? second : first).most, (second.last.serial ? second : first).last};
      }
      std::fill(spans + kSpans / 2, spans + kSpans, Span{});
    }
    return spans[(time - start_ns) >> __builtin_ctzll(span_ns)];
  }

  void change(const Holding& holding, int sign, int64_t serial) {
    Line& line = lines[holding.origin.line];
    if (std::exchange(line.changed_after, peak.serial) != peak.serial) {
      line.at_peak = line.now;
    }
    line.now += sign * holding.requested, now.parts[holding.origin.part] += sign * holding.requested;
    now.total += sign * holding.bytes, now.serial = serial;
    Span& span = current_span();
    span.last = now;
    for (Moment* highest : {&span.most, &peak}) {
      if (now.total > highest->total) {
        *highest = now;
      }
    }
  }

  void label(Holding& holding, int part) {
    now.move(holding, part), peak.move(holding, part);
    for (Span* span = &current_span(); span >= spans && !(0 < span->last.serial && span->last.serial < holding.born); --span) {
      span->most.move(holding, part), span->last.move(holding, part);
    }
    holding.origin.part = part;
  }
};

std::mutex& sheets_mutex = *new std::mutex;
std::atomic<Sheet*> sheets[kMaxCards];
Holding* newest = nullptr;
int64_t births = 0;
int64_t peak_when_renewed[kMaxCards];
std::atomic<int64_t> lines_left{0};
std::atomic<size_t> sheets_kept{0};

void unlink(Holding& holding) {
  (holding.newer ? holding.newer->older : newest) = holding.older;
  if (holding.older) {
    holding.older->newer = holding.newer;
  }
  holding.bytes = 0;
}

void keep_sheet(int64_t card, int64_t address) {
  static const int once = [] {
    const auto unlock = [] { sheets_mutex.unlock(); };
    return pthread_atfork([] { sheets_mutex.lock(); }, unlock, unlock);
  }();
  std::lock_guard lock(sheets_mutex);
  for (Holding* holding = newest; holding; holding = holding->older) {
    holding->card == card ? unlink(*holding) : void();
  }
  sheets[card] = reinterpret_cast<Sheet*>(address);
  peak_when_renewed[card] = 0, lines_left = kLinesAfterPeak, ++sheets_kept;
}

void raise_label(Holding* holding, int64_t part) {
  if (holding && holding->bytes && holding->origin.part < part) {
    sheets[holding->card].load()->label(*holding, part);
  }
}

} // namespace

Holding::Origin origin_of(c10::DeviceIndex card, size_t bytes) {
  if (!sheets[card] || (lines_left <= 0 && bytes < kAlwaysLocatedFrom) || !PyGILState_GetThisThreadState()) {
    return {};
  }
  thread_local std::unordered_map<size_t, Holding::Origin> known;
  const size_t start = mix(1, sheets_kept.load());
  if (const auto found = known.find(with_frames(start, [](size_t key, _object*) { return known.contains(key); })); found != known.end()) {
    return found->second;
  }
  static const auto locate = c10::Dispatcher::singleton().findSchemaOrThrow("drynpu::locate", "");
  c10::Stack answer;
  call_in_python(locate, answer);
  const int64_t line = answer[0].toInt();
  const Holding::Origin origin{static_cast<int32_t>(line < Sheet::kLines ? line : 0), static_cast<int32_t>(answer[1].toInt())};
  if (int64_t frames = answer[2].toInt(); frames > 0) {
    known[with_frames(start, [&](size_t, _object* code) { return Py_IncRef(code), frames-- == 0; })] = origin;
  }
  return origin;
}

void count_in(Holding& holding, c10::DeviceIndex card, size_t bytes, size_t requested, Holding::Origin origin) {
  std::lock_guard lock(sheets_mutex);
  if (Sheet* sheet = sheets[card]) {
    holding = {origin, card, static_cast<int64_t>(bytes), static_cast<int64_t>(requested), ++births, newest};
    newest = newest ? newest->newer = &holding : &holding;
    sheet->change(holding, +1, births);
    const bool has_risen = sheet->peak.total > peak_when_renewed[card] + peak_when_renewed[card] / 100;
    peak_when_renewed[card] = has_risen ? sheet->peak.total : peak_when_renewed[card];
    lines_left.store(has_risen ? kLinesAfterPeak : lines_left - 1, std::memory_order_relaxed);
  }
}

void count_out(Holding& holding) {
  std::lock_guard lock(sheets_mutex);
  if (holding.bytes) {
    sheets[holding.card].load()->change(holding, -1, births);
    unlink(holding);
  }
}

void count_refusal(c10::DeviceIndex card, size_t needed) {
  std::lock_guard lock(sheets_mutex);
  if (Sheet* sheet = sheets[card]) {
    sheet->needed_when_refused = needed;
  }
}

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  // The answer is remembered for this many of Python's frames.
  library.def("locate() -> (int line, int part, int frames)");
  library.def("keep_sheet", keep_sheet);
  library.def("label", [](std::vector<at::Tensor> tensors, int64_t part) {
    std::lock_guard lock(sheets_mutex);
    std::ranges::for_each(tensors, [&](const at::Tensor& tensor) { raise_label(holding_of(tensor), part); });
  });
  // Returns the count of blocks so far, to give as `since` later.
  library.def("label_newer", [](int64_t since, int64_t part) {
    std::lock_guard lock(sheets_mutex);
    for (Holding* holding = newest; part && holding && holding->born > since; holding = holding->older) {
      raise_label(holding, part);
    }
    return births;
  });
}

} // namespace drynpu

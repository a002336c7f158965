// A ledger's segments and history as JSON rows, which runtime/snapshots.py turns into torch's snapshot format.
#pragma once

#include <string>
#include <unordered_map>

#include "ledger.h"

namespace drynpu {
namespace snapshot_json {

// Bytes outside ASCII pass as they are, so the reader decodes them as it does file names.
inline std::string text(std::string_view value) {
  std::string quoted = "\"";
  for (const char letter : value) {
    quoted += letter == '"' || letter == '\\' ? std::string{'\\', letter} : std::string{letter};
  }
  return quoted + '"';
}

template <class Items, class Write>
std::string list(const Items& items, Write write) {
  std::string result = "[";
  for (const auto& item : items) {
    result += (result.size() > 1 ? "," : "") + write(item);
  }
  return result + ']';
}

// Each cell is an integer, or JSON already.
template <class... Cells>
std::string row(const Cells&... cells) {
  const auto write = [](const auto& cell) {
    if constexpr (std::is_integral_v<std::decay_t<decltype(cell)>>) {
      return std::to_string(cell);
    } else {
      return cell;
    }
  };
  return list(std::initializer_list<std::string>{write(cells)...}, std::identity());
}

} // namespace snapshot_json

inline std::string snapshot_as_json(Ledger& ledger) {
  using namespace snapshot_json;
  const auto [segments, entries] = ledger.snapshot();
  std::vector<torch::CapturedTraceback*> stacks;
  std::unordered_map<torch::CapturedTraceback*, int64_t> numbers{{nullptr, -1}};
  const auto number = [&](const Stack& stack) {
    const auto [entry, is_new] = numbers.emplace(stack.get(), stacks.size());
    if (is_new) {
      stacks.push_back(stack.get());
    }
    return entry->second;
  };
  const std::string segment_rows = list(segments, [&](const Ledger::Segment& segment) {
    const Ledger::Block& first = segment.blocks.front();
    const std::string blocks = list(segment.blocks, [&](const Ledger::Block& block) {
      return row(block.address, block.size, block.in_use ? block.requested : 0, block.in_use, number(block.stack));
    });
    return row(first.stream, first.pool, first.small, first.expandable, number(segment.stack), blocks);
  });
  const std::string entry_rows = list(entries, [&](const History::Entry& entry) {
    return row(text(entry.action), entry.address, entry.size, entry.stream, entry.pool, entry.time_us, number(entry.stack));
  });
  const torch::SymbolizedTracebacks symbols = torch::symbolize(stacks);
  return row(
      segment_rows, entry_rows,
      list(symbols.all_frames, [](const auto& frame) { return row(text(frame.filename), frame.lineno, text(frame.funcname)); }),
      list(symbols.tracebacks, [](const auto& frames) { return list(frames, [](uint64_t frame) { return std::to_string(frame); }); }));
}

} // namespace drynpu

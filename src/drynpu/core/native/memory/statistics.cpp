// The allocators' books for Python, under the names that torch gives them.
#include <torch/library.h>

#include "memory/allocator.h"
#include "memory/pinned.h"

namespace drynpu {
namespace {

using Record = c10::Dict<std::string, int64_t>;
using Frames = std::vector<std::tuple<std::string, int64_t, std::string>>;

Record record(std::initializer_list<std::pair<const char*, int64_t>> fields) {
  Record result;
  for (const auto& [name, value] : fields) {
    result.insert(name, value);
  }
  return result;
}

void add(Record& into, const std::string& name, const Stat& stat) {
  into.insert(name + ".current", stat.current);
  into.insert(name + ".peak", stat.peak);
  into.insert(name + ".allocated", stat.allocated);
  into.insert(name + ".freed", stat.freed);
}

Record memory_stats(int64_t card) {
  const Ledger::Stats stats = ledger(std::clamp<int64_t>(card, -2, 127)).stats();
  Record all;
  for (const auto& [name, pools] : std::initializer_list<std::pair<std::string, const StatArray&>>{
           {"allocation", stats.allocation}, {"segment", stats.segment}, {"active", stats.active},
           {"inactive_split", stats.inactive_split}, {"allocated_bytes", stats.allocated_bytes},
           {"reserved_bytes", stats.reserved_bytes}, {"active_bytes", stats.active_bytes},
           {"inactive_split_bytes", stats.inactive_split_bytes}, {"requested_bytes", stats.requested_bytes}}) {
    add(all, name + ".all", pools[0]), add(all, name + ".small_pool", pools[1]), add(all, name + ".large_pool", pools[2]);
  }
  add(all, "oversize_allocations", stats.oversize_allocations), add(all, "oversize_segments", stats.oversize_segments);
  for (const auto& [name, count] : std::initializer_list<std::pair<const char*, int64_t>>{
           {"num_alloc_retries", stats.num_alloc_retries}, {"num_ooms", stats.num_ooms},
           {"max_split_size", stats.max_split_size}, {"num_sync_all_streams", stats.num_sync_all_streams},
           {"num_device_alloc", stats.num_device_alloc}, {"num_device_free", stats.num_device_free}}) {
    all.insert(name, count);
  }
  return all;
}

Record pinned_stats() {
  const PinnedAllocator::Books books = PinnedAllocator::instance().books();
  Record all;
  add(all, "allocations", books.allocations), add(all, "allocated_bytes", books.allocated_bytes);
  add(all, "active_requests", books.active_requests), add(all, "active_bytes", books.active_bytes);
  return all;
}

void record_history(int64_t card, std::optional<std::string> context, int64_t max_entries) {
  const std::map<std::string, History::Stacks> named{
      {"state", History::kOfBlocks}, {"alloc", History::kOfAllocations}, {"all", History::kOfEverything}};
  std::lock_guard lock(ledger(card).mutex());
  ledger(card).history().configure(context ? named.at(*context) : History::kOfNothing, max_entries);
}

// Each segment with its blocks, each entry of the history with its action, and the stacks that their `frames` count to.
auto snapshot(int64_t card) {
  const auto [segments, entries] = ledger(card).snapshot();
  std::vector<torch::CapturedTraceback*> stacks;
  std::unordered_map<torch::CapturedTraceback*, size_t> numbers{{nullptr, 0}};
  const auto number = [&](const Stack& stack) {
    const auto [entry, is_new] = numbers.emplace(stack.get(), numbers.size());
    is_new ? stacks.push_back(stack.get()) : void();
    return entry->second;
  };
  std::vector<std::tuple<Record, std::vector<Record>>> segment_rows;
  for (const auto& [blocks, stack] : segments) {
    std::vector<Record> rows;
    for (const Ledger::Block& block : blocks) {
      const size_t requested = block.in_use ? block.requested : 0;
      rows.push_back(record({{"address", block.address}, {"size", block.size}, {"requested_size", requested}, {"frames", number(block.stack)}}));
    }
    const Ledger::Block& first = blocks.front();
    segment_rows.emplace_back(
        record({{"stream", first.stream}, {"pool", first.pool}, {"small", first.small}, {"expandable", first.expandable}, {"frames", number(stack)}}), rows);
  }
  std::vector<std::tuple<std::string, Record>> entry_rows;
  for (const History::Entry& entry : entries) {
    entry_rows.emplace_back(
        entry.action, record({{"address", entry.address}, {"size", entry.size}, {"stream", entry.stream}, {"pool", entry.pool},
                              {"time_us", entry.time_us}, {"frames", number(entry.stack)}}));
  }
  const torch::SymbolizedTracebacks symbols = torch::symbolize(stacks);
  std::vector<Frames> stack_rows(1);
  for (const auto& frames : symbols.tracebacks) {
    stack_rows.emplace_back();
    for (const uint64_t frame : frames) {
      stack_rows.back().emplace_back(symbols.all_frames[frame].filename, symbols.all_frames[frame].lineno, symbols.all_frames[frame].funcname);
    }
  }
  return std::make_tuple(segment_rows, entry_rows, stack_rows);
}

} // namespace

TORCH_LIBRARY_FRAGMENT(drynpu, library) {
  library.def("memory_stats", memory_stats);
  library.def("pinned_stats", pinned_stats);
  library.def("record_history", record_history);
  library.def("snapshot", snapshot);
}

} // namespace drynpu

#include "memory/host_memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <optional>
#include <string>
#include <vector>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "torch_compat.h"

namespace drynpu {
namespace {

constexpr size_t kMapFrom = size_t{256} << 20;
constexpr int64_t kHostMargin = int64_t{64} << 20;
constexpr int64_t kUnknown = int64_t{1} << 62;

struct Mapping {
  void* start;
  size_t bytes;
};

void unmap(void* context) {
  const std::unique_ptr<Mapping> mapping(static_cast<Mapping*>(context));
  munmap(mapping->start, mapping->bytes);
}

// The number after `key` in a file of "key number" lines; with no key, the number that starts the file.
std::optional<int64_t> read_number(const std::string& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(key)) {
      char* end = nullptr;
      const int64_t number = std::strtoll(line.c_str() + key.size(), &end, 10);
      return end == line.c_str() + key.size() ? std::nullopt : std::optional(number);
    }
  }
  return std::nullopt;
}

int64_t cgroup_room(const std::string& folder, const char* limit_file, const char* usage_file, const std::string& prefix) {
  const auto limit = read_number(folder + limit_file);
  if (!limit || *limit >= kUnknown) {
    return kUnknown;
  }
  const auto stat = [&](const char* key) { return read_number(folder + "memory.stat", prefix + key).value_or(0); };
  return *limit - read_number(folder + usage_file).value_or(0) + stat("inactive_file ") + stat("active_file ");
}

int64_t available_host_memory() {
  const auto free_kib = read_number("/proc/meminfo", "MemAvailable:");
  if (!free_kib) {
    return kUnknown;
  }
  const int64_t swap = read_number("/proc/meminfo", "SwapFree:").value_or(0) * 1024;
  return swap +
      std::min({*free_kib * 1024, cgroup_room("/sys/fs/cgroup/", "memory.max", "memory.current", ""),
                cgroup_room("/sys/fs/cgroup/memory/", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")});
}

size_t absent_bytes(const void* start, size_t bytes) {
#ifdef __linux__
  const size_t page = sysconf(_SC_PAGESIZE);
  const auto first = reinterpret_cast<uintptr_t>(start) / page * page;
  std::vector<unsigned char> pages((bytes + page - 1) / page);
  if (mincore(reinterpret_cast<void*>(first), bytes, pages.data()) == 0) {
    return page * std::count_if(pages.begin(), pages.end(), [](unsigned char state) { return !(state & 1); });
  }
#endif
  return 0;
}

} // namespace

c10::DataPtr reserve_host_memory(c10::Allocator& cpu_allocator, size_t bytes) {
  if (bytes < kMapFrom || is_computing) {
    try {
      return cpu_allocator.allocate(bytes);
    } catch (const c10::Error&) {
      host_out_of_memory(bytes);
    }
  }
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) {
    host_out_of_memory(bytes);
  }
  return {start, new Mapping{start, bytes}, unmap, c10::kCPU};
}

bool host_can_hold(size_t bytes, const void* start) {
  // Asking the kernel is slow, so each answer covers a share of what was free then.
  thread_local size_t allowance = 0;
  if (bytes <= allowance) {
    allowance -= bytes;
    return true;
  }
  if (takes_no_memory()) {
    return true;
  }
  const size_t room = std::max<int64_t>(available_host_memory() - kHostMargin, 0);
  if (bytes > room) {
    allowance = 0;
    return start && absent_bytes(start, bytes) <= room;
  }
  allowance = (room - bytes) / 8;
  return true;
}

void host_out_of_memory(size_t bytes) {
  TORCH_CHECK(
      false, "drynpu: host memory ran out, not the card's: this machine cannot provide another ",
      format_size(bytes), ". The simulated card keeps its tensors in host memory. ",
      "Use a smaller model or batch, or a machine with more memory.");
}

void trim_host_heap() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

} // namespace drynpu

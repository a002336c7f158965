#include "contents.h"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>
#include <sys/mman.h>

#include <cstring>
#include <mutex>
#include <unordered_map>

namespace drynpu::shapes {
namespace {

// Below this, a mapping of its own would cost more than the bytes.
constexpr size_t kMapFrom = 16 << 10;

struct Allocation {
  size_t bytes;
  Content content = Content::kTrue;
  at::ScalarType dtype = at::ScalarType::Undefined; // of `value`
  double value = 0;
};

// Never destroyed: tensors outlive static destructors.
std::mutex& allocations_mutex = *new std::mutex;
auto& allocations = *new std::unordered_map<const void*, Allocation>;

void release(void* start) {
  std::unique_lock lock(allocations_mutex);
  const auto entry = allocations.extract(start);
  lock.unlock();
  // With no entry, a library took it from torch's allocator before ours was in place.
  entry && entry.mapped().bytes >= kMapFrom ? void(munmap(start, entry.mapped().bytes)) : c10::free_cpu(start);
}

// All memory starts as zeros, so that an index which no kernel wrote is still in range.
class Allocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(size_t bytes) override {
    void* start = nullptr;
    if (bytes >= kMapFrom) {
      start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      TORCH_CHECK(
          start != MAP_FAILED, "drynpu: the host refused ", bytes, " bytes of address space. A shapes-only run maps ",
          "every tensor without using it: lift `ulimit -v`, and see vm.overcommit_memory and vm.max_map_count.");
    } else if (bytes) {
      start = std::memset(c10::alloc_cpu(bytes), 0, bytes);
    }
    if (start) {
      std::lock_guard lock(allocations_mutex);
      allocations.emplace(start, Allocation{bytes});
    }
    return {start, start, release, c10::kCPU};
  }
  c10::DeleterFnPtr raw_deleter() const override {
    return release;
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
};

bool has_data(const at::Tensor& tensor) {
  return tensor.has_storage() && !tensor.key_set().has_any(c10::python_ks) && !tensor.is_meta();
}

Allocation* allocation_of(const at::Tensor& tensor) {
  const auto found = has_data(tensor) ? allocations.find(tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get()) : allocations.end();
  return found == allocations.end() ? nullptr : &found->second;
}

} // namespace

void install_allocator() {
  const auto unlock = [] { allocations_mutex.unlock(); };
  pthread_atfork([] { allocations_mutex.lock(); }, unlock, unlock);
  c10::SetCPUAllocator(new Allocator);
}

State state_of(const at::Tensor& tensor) {
  const bool inexact = is_inexact(tensor.scalar_type());
  std::lock_guard lock(allocations_mutex);
  const Allocation* allocation = allocation_of(tensor);
  if (!allocation) {
    // A bare UntypedStorage, as deepcopy makes, goes past our allocator. Memory that is not torch's cannot be resized.
    const bool is_hollow = inexact && has_data(tensor) && tensor.storage().resizable() && tensor.storage().nbytes() >= hollow_from;
    return {is_hollow ? Content::kHollow : Content::kTrue, 1, inexact};
  }
  if (allocation->content != Content::kHollow && !(inexact && allocation->bytes >= hollow_from)) {
    return {allocation->content, 0, inexact};
  }
  const bool is_known = allocation->content == Content::kHollow && allocation->dtype == tensor.scalar_type();
  return {Content::kHollow, is_known ? allocation->value : inexact, inexact || is_inexact(allocation->dtype)};
}

void set_state(const at::Tensor& tensor, Content content, double value) {
  std::lock_guard lock(allocations_mutex);
  if (Allocation* allocation = allocation_of(tensor)) {
    const bool stays_bytes = content == Content::kHollow && is_inexact(allocation->dtype) && !is_inexact(tensor.scalar_type());
    *allocation = {allocation->bytes, content, stays_bytes ? allocation->dtype : tensor.scalar_type(), value};
  }
}

} // namespace drynpu::shapes

#include "memory/sharing.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <list>

#include "memory/allocator.h"
#include "memory/host_memory.h"

namespace drynpu {
namespace {

// In the file, before a storage's bytes.
struct alignas(512) SharedHeader {
  std::atomic<int64_t> token; // the sender's, until it frees the memory
  std::atomic<int64_t> awaited; // handles that were made and not yet opened
  std::atomic<int64_t> holders;
};

class SharedRegion {
 public:
  SharedRegion(int file, int64_t offset, size_t bytes) : offset(offset), length_(sizeof(SharedHeader) + bytes) {
    start_ = mmap(nullptr, length_, PROT_READ | PROT_WRITE, MAP_SHARED, file, offset);
    TORCH_CHECK(start_ != MAP_FAILED, "drynpu: cannot map shared memory for an npu tensor: ", std::strerror(errno));
  }
  ~SharedRegion() {
    munmap(start_, length_);
  }
  SharedRegion(const SharedRegion&) = delete;

  SharedHeader& header() const {
    return *static_cast<SharedHeader*>(start_);
  }
  void* data() const {
    return &header() + 1;
  }
  // A forked child has its parent's regions, and no part in their counts.
  bool is_inherited() const {
    return getpid() != process_;
  }
  void discard() const {
    header().token = 0;
#ifdef MADV_REMOVE
    madvise(start_, length_, MADV_REMOVE);
#endif
  }

  const int64_t offset;

 private:
  const pid_t process_ = getpid();
  const size_t length_;
  void* start_;
};

struct SentMemory {
  SharedRegion region;
  // Holds the entry in the ledger. Its bytes stay too, for host aliases that were made before the move.
  c10::DataPtr original;
};

// What the sender has dropped. Never destroyed: tensors outlive static destructors.
struct Limbo {
  std::mutex mutex;
  std::list<std::unique_ptr<SentMemory>> waiting;

  static Limbo& instance() {
    static Limbo* const limbo = [] {
      const auto unlock = [] { instance().mutex.unlock(); };
      pthread_atfork([] { instance().mutex.lock(); }, unlock, unlock);
      return new Limbo;
    }();
    return *limbo;
  }
};

// A sent storage's context. Its weak aliases share it.
using SentShare = std::shared_ptr<SentMemory>;

void drop_sent(void* context) {
  delete static_cast<SentShare*>(context);
}

void enter_limbo(SentMemory* sent) {
  {
    std::lock_guard lock(Limbo::instance().mutex);
    Limbo::instance().waiting.emplace_back(sent);
  }
  collect_sent_memory();
}

void drop_received(void* context) {
  const std::unique_ptr<SharedRegion> region(static_cast<SharedRegion*>(context));
  if (!region->is_inherited()) {
    --region->header().holders;
  }
}

int64_t size_of_file(int file) {
  struct stat status;
  TORCH_CHECK(fstat(file, &status) == 0, "drynpu: cannot read shared memory: ", std::strerror(errno));
  return status.st_size;
}

SentMemory* move_to_file(c10::StorageImpl& storage, int file, int64_t token) {
  const size_t bytes = storage.nbytes();
  if (!host_can_hold(bytes)) {
    host_out_of_memory(bytes);
  }
  const int64_t page = sysconf(_SC_PAGESIZE), offset = size_of_file(file);
  const int64_t end = (offset + sizeof(SharedHeader) + bytes + page - 1) / page * page;
  TORCH_CHECK(ftruncate(file, end) == 0, "drynpu: cannot make shared memory for an npu tensor: ", std::strerror(errno));
  auto* sent = new SentMemory{{file, offset, bytes}};
  sent->region.header().token = token;
  // A queue pickles on a thread of its own, while the sender goes on writing to the tensor.
  const BetweenKernels between_kernels;
  std::memcpy(sent->region.data(), storage.data(), std::min(bytes, storage.nbytes()));
  sent->original = storage.set_data_ptr({sent->region.data(), new SentShare(sent, enter_limbo), drop_sent, storage.device()});
  return sent;
}

} // namespace

int64_t send_storage(c10::StorageImpl& storage, int file, int64_t token, bool can_move) {
  collect_sent_memory();
  const auto* share = storage.data_ptr().cast_context<SentShare>(drop_sent);
  SentMemory* sent = share ? share->get() : nullptr;
  TORCH_CHECK(
      storage.data_ptr().get_deleter() != drop_received,
      "Attempted to send NPU tensor received from another process. Send a clone of it.");
  TORCH_CHECK(sent || is_own_memory(storage.data_ptr()), "This npu tensor does not own its memory. Send a clone of it.");
  if (!sent || sent->region.is_inherited()) {
    TORCH_CHECK(
        can_move,
        "drynpu moves an npu tensor's memory when it is first sent to another process, and a DLPack capsule, a weak "
        "reference or a tensor made from its address would be left behind. Send it before making those, or send a clone.");
    sent = move_to_file(storage, file, token);
  }
  ++sent->region.header().awaited;
  return sent->region.offset;
}

c10::DataPtr hold_bytes(c10::StorageImpl& storage) {
  const auto* share = storage.data_ptr().cast_context<SentShare>(drop_sent);
  return share ? c10::DataPtr((*share)->region.data(), new SentShare(*share), drop_sent, storage.device())
               : weak_alias(storage);
}

c10::DataPtr receive_memory(int file, int64_t token, int64_t offset, size_t bytes, c10::Device device) {
  constexpr const char* kGone = "The memory of this npu tensor is gone: the process that sent it has freed it.";
  const int64_t room = size_of_file(file) - offset - static_cast<int64_t>(sizeof(SharedHeader));
  TORCH_CHECK(offset >= 0 && room >= 0 && bytes <= static_cast<size_t>(room), "This handle names no memory of its sender.");
  auto region = std::make_unique<SharedRegion>(file, offset, bytes);
  SharedHeader& header = region->header();
  TORCH_CHECK(header.token == token, kGone);
  ++header.holders;
  // One handle may be opened by many.
  for (int64_t awaited = header.awaited; awaited > 0 && !header.awaited.compare_exchange_weak(awaited, awaited - 1);) {
  }
  void* data = region->data();
  return {data, region.release(), drop_received, device};
}

bool collect_sent_memory() {
  std::vector<std::unique_ptr<SentMemory>> unused; // freed outside the lock: a refund may need Python's
  std::lock_guard lock(Limbo::instance().mutex);
  std::erase_if(Limbo::instance().waiting, [&](std::unique_ptr<SentMemory>& sent) {
    if (!sent->region.is_inherited()) {
      // In this order: a receiver becomes a holder before it stops being awaited.
      if (sent->region.header().awaited > 0 || sent->region.header().holders > 0) {
        return false;
      }
      sent->region.discard();
    }
    unused.push_back(std::move(sent));
    return true;
  });
  return !unused.empty();
}

} // namespace drynpu

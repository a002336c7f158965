// The calls that have not ended, and those that failed unseen: what a wait for the card has to cover.
#pragma once

#include <c10/util/Exception.h>
#include <unistd.h>

#include <atomic>
#include <condition_variable>
#include <map>

// The interpreter that loads this library has them, so the build needs no Python headers.
extern "C" {
__attribute__((visibility("default"))) int PyGILState_Check();
__attribute__((visibility("default"))) void* PyEval_SaveThread();
__attribute__((visibility("default"))) void PyEval_RestoreThread(void*);
}

namespace drynpu::hccl {

constexpr int64_t kAny = -1;

// Calls are carried out by Python threads, which a waiter that kept the GIL would starve.
inline std::unique_ptr<void, void (*)(void*)> without_gil() {
  return {PyGILState_Check() ? PyEval_SaveThread() : nullptr, PyEval_RestoreThread};
}

struct Call {
  static inline std::atomic<uint64_t> issued{0};

  int64_t card;
  int64_t stream; // the one that it would take on the card
  std::shared_ptr<Call> batch;
  const uint64_t turn = issued++;
  std::atomic<bool> watched{false};
  std::string error;

  bool failed_unseen() const {
    return !error.empty() && !watched && !(batch && batch->watched);
  }
  void report() const {
    fprintf(stderr, "drynpu: an hccl call that nothing waited for failed: %s\n", error.c_str());
  }
};

class Outstanding {
 public:
  // On the card a future's callbacks run when their call is issued, so they cannot wait for a later one.
  static inline thread_local uint64_t in_callback_of = UINT64_MAX;

  static Outstanding& instance() {
    static auto* const outstanding = new Outstanding; // never destroyed: its threads outlive static destructors
    return *outstanding;
  }

  void add(const std::shared_ptr<Call>& call) {
    std::lock_guard lock(mutex_);
    pending_.emplace(call->turn, call);
  }

  void end(const std::shared_ptr<Call>& call) {
    std::lock_guard lock(mutex_);
    pending_.erase(call->turn);
    if (call->failed_unseen()) {
      failed_.push_back(call);
      [[maybe_unused]] static const int registered = std::atexit([] { instance().fail_the_process(); });
    }
    changed_.notify_all();
  }

  // Whether there was anything to wait for.
  bool wait(int64_t card, int64_t stream = kAny, uint64_t before = UINT64_MAX) {
    const auto is_idle = [&] {
      return std::none_of(pending_.begin(), pending_.lower_bound(std::min(before, in_callback_of)), [&](auto& entry) {
        return (card == kAny || card == entry.second->card) && (stream == kAny || stream == entry.second->stream);
      });
    };
    if (getpid() != process_) {
      return false;
    }
    if (std::lock_guard lock(mutex_); is_idle()) {
      return false;
    }
    const auto released = without_gil();
    std::unique_lock lock(mutex_);
    changed_.wait(lock, is_idle);
    return true;
  }

  // As any failure on the card, one that no work has reported comes out at the next wait for a card.
  bool synchronize(int64_t card) {
    const bool waited = wait(card);
    std::lock_guard lock(mutex_);
    for (; raised_ < failed_.size() && getpid() == process_; ++raised_) {
      if (Call& call = *failed_[raised_]; call.failed_unseen()) {
        call.watched = true;
        throw c10::DistBackendError(call.error, nullptr);
      }
    }
    return waited;
  }

  // When a group ends, what has failed so far is left to the exit status.
  void stop_raising() {
    std::lock_guard lock(mutex_);
    raised_ = failed_.size();
  }

 private:
  // The card's watchdog takes the process down.
  void fail_the_process() {
    for (const auto& call : failed_) {
      if (call->failed_unseen() && getpid() == process_) {
        call->report();
        std::fflush(nullptr);
        std::_Exit(1);
      }
    }
  }

  const pid_t process_ = getpid(); // a forked child has none of the threads
  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<uint64_t, std::shared_ptr<Call>> pending_;
  std::vector<std::shared_ptr<Call>> failed_;
  size_t raised_ = 0;
};

} // namespace drynpu::hccl

// The two ends of one call: Python keeps the promise, and the caller the work.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <thread>

// The interpreter that loads this library has them, so the build needs no Python headers.
extern "C" {
__attribute__((visibility("default"))) int PyGILState_Check();
__attribute__((visibility("default"))) void* PyEval_SaveThread();
__attribute__((visibility("default"))) void PyEval_RestoreThread(void*);
}

namespace drynpu::hccl {

using Future = c10::intrusive_ptr<c10::ivalue::Future>;

// A c10d::Work for its waiting, and so that operators can take it.
class Promise final : public c10d::Work {
 public:
  explicit Promise(std::vector<at::Tensor> results)
      : results_(std::move(results)), future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {}

  ~Promise() override {
    if (!unseen_error_.empty() && !watched) {
      fprintf(stderr, "drynpu: an hccl call that nothing waited for failed: %s\n", unseen_error_.c_str());
    }
  }

  // It lets go of the tensors before a waiter wakes, so that the card's memory does not depend on timing.
  void complete(const std::optional<std::string>& error, bool report_if_unseen) {
    std::exception_ptr exception;
    if (error) {
      unseen_error_ = report_if_unseen ? *error : "";
      exception = std::make_exception_ptr(c10::DistBackendError(*error, nullptr));
    }
    completer_ = std::this_thread::get_id();
    exception ? future_->setError(exception) : future_->markCompleted(results_);
    future_.reset();
    results_.clear();
    finish(exception);
  }

  bool is_completed_here() const {
    return completer_ == std::this_thread::get_id();
  }
  Future getFuture() override {
    return future_;
  }
  std::vector<at::Tensor> result() override {
    return results_;
  }

  std::atomic<bool> watched{false};

 private:
  std::vector<at::Tensor> results_;
  Future future_;
  std::string unseen_error_;
  std::atomic<std::thread::id> completer_;
};

class Work final : public c10d::Work {
 public:
  // Made before the call starts.
  explicit Work(c10::intrusive_ptr<Promise> promise)
      : promise_(std::move(promise)), results_(promise_->result()), future_(promise_->getFuture()) {}

  bool wait(std::chrono::milliseconds timeout) override {
    promise_->watched = true;
    if (promise_->is_completed_here()) { // perhaps in one of the future's callbacks, which would wait for itself
      future_->waitAndThrow();
      return true;
    }
    // The call is carried out by a Python thread, which a waiter that kept the GIL would starve.
    const std::unique_ptr<void, void (*)(void*)> gil(
        PyGILState_Check() ? PyEval_SaveThread() : nullptr, PyEval_RestoreThread);
    return promise_->wait(timeout);
  }

  bool isCompleted() override {
    return future_->completed();
  }
  bool isSuccess() const override {
    return !future_->hasError();
  }
  std::exception_ptr exception() const override {
    return future_->exception_ptr();
  }
  Future getFuture() override {
    promise_->watched = true;
    return future_;
  }
  std::vector<at::Tensor> result() override {
    return results_;
  }

 private:
  c10::intrusive_ptr<Promise> promise_;
  std::vector<at::Tensor> results_;
  Future future_;
};

} // namespace drynpu::hccl

// The two ends of one call: Python keeps the promise, and the caller the work.
#pragma once

#include <torch/csrc/distributed/c10d/Work.hpp>

#include <thread>

#include "outstanding.h"

namespace drynpu::hccl {

using Future = c10::intrusive_ptr<c10::ivalue::Future>;

// A c10d::Work for its waiting, and so that operators can take it.
class Promise final : public c10d::Work {
 public:
  Promise(std::vector<at::Tensor> results, std::shared_ptr<Call> call)
      : call(std::move(call)),
        results_(std::move(results)),
        future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors())) {}

  ~Promise() override {
    if (!call->batch && call->failed_unseen()) {
      call->report();
    }
  }

  // It lets go of the tensors before a waiter wakes, so that the card's memory does not depend on timing.
  void complete(const std::optional<std::string>& error, bool report_if_unseen) {
    const auto exception = error ? std::make_exception_ptr(c10::DistBackendError(*error, nullptr)) : nullptr;
    call->error = report_if_unseen ? error.value_or("") : "";
    completer_ = std::this_thread::get_id();
    const uint64_t outer = std::exchange(Outstanding::in_callback_of, std::min(Outstanding::in_callback_of, call->turn));
    exception ? future_->setError(exception) : future_->markCompleted(results_);
    Outstanding::in_callback_of = outer;
    future_.reset();
    results_.clear();
    Outstanding::instance().end(call);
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

  const std::shared_ptr<Call> call;

 private:
  std::vector<at::Tensor> results_;
  Future future_;
  std::atomic<std::thread::id> completer_;
};

class Work final : public c10d::Work {
 public:
  // Made before the call starts.
  explicit Work(c10::intrusive_ptr<Promise> promise)
      : promise_(std::move(promise)), results_(promise_->result()), future_(promise_->getFuture()) {}

  bool wait(std::chrono::milliseconds timeout) override {
    Call& call = *promise_->call;
    call.watched = true;
    if (promise_->is_completed_here()) { // perhaps in one of the future's callbacks, which would wait for itself
      future_->waitAndThrow();
    } else {
      const auto released = without_gil();
      promise_->wait(timeout);
    }
    Outstanding::instance().wait(kAny, call.stream, call.turn);
    if (is_barrier) {
      Outstanding::instance().synchronize(call.card);
    }
    return true;
  }
  void synchronize() override {
    wait(kNoTimeout);
  }
  // Not an override in torch 2.7, which lacks it.
  void blockCurrentStream() {
    synchronize();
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
    promise_->call->watched = true;
    return future_;
  }
  std::vector<at::Tensor> result() override {
    return results_;
  }

  bool is_barrier = false; // on the card, waiting for one is a wait for the whole card

 private:
  c10::intrusive_ptr<Promise> promise_;
  std::vector<at::Tensor> results_;
  Future future_;
};

} // namespace drynpu::hccl

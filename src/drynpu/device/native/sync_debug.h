// torch.npu.set_sync_debug_mode: a notice or an error where the card would make the host wait for a stream.
#pragma once

#include <ATen/ops/_local_scalar_dense_ops.h>
#include <ATen/ops/copy_ops.h>
#include <torch/library.h>

#include <atomic>

#include "kernel_scope.h"
#include "notice.h"

namespace drynpu {

enum class SyncDebugMode { kOff, kWarn, kError };

inline std::atomic<SyncDebugMode> sync_debug_mode{SyncDebugMode::kOff};

inline void note_sync() {
  if (sync_debug_mode != SyncDebugMode::kOff && !in_kernel()) {
    constexpr const char* kText = "called a synchronizing NPU operation";
    TORCH_CHECK(sync_debug_mode == SyncDebugMode::kWarn, kText);
    notice(kText);
  }
}

namespace watched_for_sync {

constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

inline at::Scalar item(c10::DispatchKeySet keys, const at::Tensor& self) {
  if (self.is_privateuseone()) {
    note_sync();
  }
  return at::_ops::_local_scalar_dense::redispatch(keys & kBelow, self);
}

inline at::Tensor& copy(c10::DispatchKeySet keys, at::Tensor& self, const at::Tensor& source, bool non_blocking) {
  const bool to_host = self.is_cpu() && source.is_privateuseone();
  // A 0-dim host tensor may be a Python number, which the card takes as a kernel's argument.
  const bool to_card = self.is_privateuseone() && source.is_cpu() && source.dim() > 0;
  if ((to_host || to_card) && !non_blocking && self.numel() > 0) {
    note_sync();
  }
  return at::_ops::copy_::redispatch(keys & kBelow, self, source, non_blocking);
}

} // namespace watched_for_sync

inline void set_sync_debug_mode(SyncDebugMode mode) {
  if (mode != SyncDebugMode::kOff) {
    // Registered at first use, so that a process which never asks pays nothing.
    [[maybe_unused]] static const auto* const watchers = [] {
      auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
      library->impl("_local_scalar_dense", TORCH_FN(watched_for_sync::item));
      library->impl("copy_", TORCH_FN(watched_for_sync::copy));
      return library;
    }();
  }
  sync_debug_mode = mode;
}

} // namespace drynpu

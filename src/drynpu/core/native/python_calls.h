// Calling Python from inside an operator, and knowing which of its lines the call came from.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>
#include <c10/util/ScopeExit.h>

#include "dispatch/verdicts.h"
#include "torch_compat.h"

namespace drynpu {

// An operator, and not a ctypes callback, so that an exception in it, even a KeyboardInterrupt, is not lost.
inline void call_in_python(const c10::OperatorHandle& op, c10::Stack& stack) {
  // torch hands a Python kernel's call to any active dispatch mode.
  const c10::impl::TorchDispatchModeTLS modes = c10::impl::TorchDispatchModeTLS::get_state();
  const c10::impl::ForceDispatchKeyGuard keys;
  c10::impl::TorchDispatchModeTLS::set_state({});
  const auto restore = c10::make_scope_exit([&] { c10::impl::TorchDispatchModeTLS::set_state(modes); });
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &stack);
}

// Folds Python's frames into `key`, from the innermost, until `enough` says so.
template <class Enough>
size_t with_frames(size_t key, Enough enough) {
  if (enough(key, nullptr)) {
    return key;
  }
  const int lock = PyGILState_Ensure();
  _object* frame = PyEval_GetFrame();
  for (Py_IncRef(frame); frame;) {
    _object* code = PyFrame_GetCode(frame);
    key = mix(key, reinterpret_cast<size_t>(code), PyFrame_GetLineNumber(frame));
    Py_DecRef(std::exchange(frame, enough(key, code) ? nullptr : PyFrame_GetBack(frame)));
    Py_DecRef(code);
  }
  PyGILState_Release(lock);
  return key;
}

} // namespace drynpu

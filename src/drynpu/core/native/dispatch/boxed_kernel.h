// The one kernel behind nearly every operator: it runs the CPU's kernel on the same memory.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <mutex>

#include "dispatch/conversion.h"
#include "dispatch/host_call.h"
#include "dispatch/layout.h"
#include "dispatch/prefilter.h"
#include "dispatch/widening.h"

namespace drynpu {

// From determinism/kernels/substitutes.cpp, a library of its own that is loaded when a level needs it.
using Substitute = std::function<bool(c10::Stack&, int level)>;
using LevelFunction = int (*)();
using FindSubstitute = void (*)(const c10::OperatorHandle&, Substitute&);
void use_substitutes(LevelFunction level, FindSubstitute find);
int deterministic_level();

// What an operator's schema and the profile say about it, worked out once.
struct OperatorInfo {
  enum class Kind : uint8_t { kTensor, kTensorList, kGenerator, kDevice };
  struct Argument {
    size_t position;
    Kind kind;
    Parameter parameter;
  };

  explicit OperatorInfo(const c10::OperatorHandle& op);

  // The kernel that stands in for the CPU's at the deterministic level in force, if any, and that level.
  std::pair<const Substitute*, int> substitute() const;

  c10::OperatorHandle op;
  const char* name;
  size_t argument_count;
  size_t result_count;
  MatrixWork matrix_work;
  const Prefilter& prefilter;
  bool runs_on_host; // as the card does with an operator for which it has no kernel
  Conversion conversion;
  Layout layout;
  bool follows_inputs; // the CPU gives its result their layout
  bool computes; // and does not only read a value back
  std::vector<Argument> arguments;

 private:
  mutable std::once_flag substitute_found_;
  mutable Substitute substitute_;
};

class BoxedKernel final : public c10::OperatorKernel {
 public:
  explicit BoxedKernel(c10::DispatchKey host_key) : host_key_(host_key) {}
  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet, c10::Stack* stack);

 private:
  const c10::DispatchKeySet host_key_;
  std::once_flag described_;
  std::optional<OperatorInfo> info_;
};

// For operators that are defined later, such as a library's own.
void boxed_fallback(const c10::OperatorHandle& op, c10::Stack* stack);

} // namespace drynpu

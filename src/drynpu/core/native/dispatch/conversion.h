// Runs what the card accepts and the CPU's kernel refuses, by converting the arguments and the results.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/FunctionRef.h>

namespace drynpu {

// `ascend/data/tables/conversions.tsv` explains them.
enum class Conversion {
  kNone, kFloat32Inside, kMixedFloats, kInt32Target, kIntegersAsFloats, kHalfToFloat, kIntegerValues, kBoolAsBytes
};

// The CPU's, or the one that stands in for it at a deterministic level.
using HostKernel = c10::function_ref<void(c10::Stack&)>;

Conversion conversion_named(const std::string& name);

// `dtypes` has a bit for each ScalarType among the card's tensors.
bool has_half_precision(uint64_t dtypes);
bool needs_conversion(Conversion conversion, uint64_t dtypes);

// The softmax family's `half_to_float`, and its backward. Returns false for any other call.
bool run_half_to_float(const c10::OperatorHandle& op, HostKernel kernel, c10::Stack& stack);

// The two take host arguments on the stack, and leave the results there.
void run_converted(const c10::OperatorHandle& op, Conversion conversion, HostKernel kernel, c10::Stack& stack);
void run_or_retry_in_float32(const c10::OperatorHandle& op, HostKernel kernel, c10::Stack& stack);

} // namespace drynpu

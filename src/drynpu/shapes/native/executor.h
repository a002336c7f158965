// Takes the place of each of the CPU's kernels, and so of the card's, which are the CPU's on aliases. The rules, the
// layouts and the ledger stand above it, and work as in a run with true values.
#pragma once

#include "operators.h"

namespace drynpu::shapes {

void execute(const Operator& op, c10::Stack& stack);

// While set, values are only passed around: Python is told of no read.
inline thread_local bool is_quiet = false;

} // namespace drynpu::shapes

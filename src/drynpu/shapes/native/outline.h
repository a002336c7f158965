// The shapes of what a call would make, worked out by a meta kernel once for each signature.
#pragma once

#include "operators.h"

namespace drynpu::shapes {

struct Shape {
  c10::DimVector sizes, strides;
  at::ScalarType dtype;

  size_t bytes() const {
    return c10::multiply_integers(sizes) * c10::elementSize(dtype);
  }
};

struct Outline {
  c10::Stack results; // each tensor is an empty one that marks its place
  std::vector<Shape> made; // those tensors, in order, but for results that are arguments
  std::vector<Shape> written; // the written arguments, in order, as the call leaves them
};

// Nothing if the operator has no meta kernel, or that refuses the call.
std::shared_ptr<const Outline> outline_of(const Operator& op, Values arguments);

} // namespace drynpu::shapes

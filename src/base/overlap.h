// Whether tensors share memory. Engines cut many tensors out of one buffer, so comparing address ranges is not enough.
#pragma once

#include <initializer_list>

#include "kvsieve/tensor.h"

namespace kvsieve {

// Whether some byte belongs to both. Strides that are too irregular to settle quickly count as overlapping.
bool overlap(const Tensor& a, const Tensor& b);

// Whether they are the same elements in the same order, as for a call that works in place.
bool is_same_view(const Tensor& a, const Tensor& b);

struct NamedTensor {
  const char* name;
  const Tensor& tensor;  // may be left out
};

// Throws ValueError if a tensor that the call writes overlaps any other.
void check_apart(const char* call, std::initializer_list<NamedTensor> written, std::initializer_list<NamedTensor> read);

}  // namespace kvsieve

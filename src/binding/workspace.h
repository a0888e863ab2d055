// Reads the context of a call that takes a workspace.
#pragma once

#include "binding/ffi.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve::ffi {

// C++ callers pass a workspace as a pointer and a size, so the checks that only a tensor needs are here.
Context context_with_workspace(Arguments& arguments, const Tensor& first, const char* first_name = "q");

// The same, and then the address and size of fresh memory, which stands in for a workspace that is left out.
Context context_with_scratch(Arguments& arguments, const Tensor& first, const char* first_name = "q");

}  // namespace kvsieve::ffi

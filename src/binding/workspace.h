// Reads the context of a call that takes a workspace.
#pragma once

#include "binding/ffi.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve::ffi {

// Reads the workspace, the threads, whether the workspace is clean, and the address and size of fresh memory, which
// stands in for a workspace that is left out. C++ callers pass a pointer and a size, so the checks that only a tensor
// needs are here.
Context context_with_workspace(Arguments& arguments, const Tensor& first, const char* first_name = "q");

}  // namespace kvsieve::ffi

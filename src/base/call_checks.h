// Checks on what several calls have in common: their workspace and their indices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "base/index_array.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// Throws unless the context's workspace is aligned and large enough. If none is needed, anything passes. Returns
// the part that the call may write.
Tensor check_workspace(const char* call, const Context& context, std::size_t needed_bytes, std::optional<int> k = {});

// Returns values[index] if it lies in 0 .. most. The message starts with `noun` and `index`, such as "row 3".
std::int64_t check_element(const char* call, const char* noun, const char* name, const IndexArray& values, int index,
                           std::int64_t most);

}  // namespace kvsieve

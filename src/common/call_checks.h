// Checks on what several calls have in common: their workspace, their outputs and their indices.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "common/index_array.h"
#include "kvsieve/context.h"

namespace kvsieve {

// Throws unless the context's workspace is aligned and large enough. If none is needed, anything passes.
void check_workspace(const char* call, const Context& context, std::size_t needed_bytes, std::optional<int> k = {});

// Whether two [rows, k] outputs of 4-byte elements are known to overlap. Column slices of one buffer do not.
bool rows_overlap(const void* a, std::int64_t a_stride, const void* b, std::int64_t b_stride, std::int64_t rows, int k);

// Returns values[index] if it lies in 0 .. most. The message starts with `noun` and `index`, such as "row 3".
std::int64_t check_element(const char* call, const char* noun, const char* name, const IndexArray& values, int index,
                           std::int64_t most);

}  // namespace kvsieve

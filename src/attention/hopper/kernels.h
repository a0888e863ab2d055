// Hopper's two attention kernels, each in a file of its own so that they compile in parallel.
#pragma once

#include "attention/params.h"
#include "attention/sparse_params.h"
#include "kvsieve/context.h"

namespace kvsieve::hopper {

// The queries that each takes at a time.
inline constexpr int kNarrowQueries = 16;
inline constexpr int kWideQueries = 64;

void attend_narrow(const AttentionParams& params, const Context& context);
void attend_narrow(const SparseParams& params, const Context& context);
void attend_wide(const AttentionParams& params, const Context& context);
void attend_wide(const SparseParams& params, const Context& context);

}  // namespace kvsieve::hopper

// Hopper's two attention kernels, each in a file of its own so that they compile in parallel.
#pragma once

#include "attention/params.h"
#include "attention/sparse_params.h"
#include "kvsieve/context.h"

namespace kvsieve::hopper {

namespace narrow {
// The queries that it takes at a time.
inline constexpr int kFewQueries = 16;
inline constexpr int kMostQueries = 32;

void attend(const AttentionParams& params, const Context& context);
void attend(const SparseParams& params, const Context& context);
}  // namespace narrow

namespace wide {
void attend(const AttentionParams& params, const Context& context);
void attend(const SparseParams& params, const Context& context);
}  // namespace wide

}  // namespace kvsieve::hopper

// The sizes of selection that routes and kernels both count in.
#pragma once

#include "base/portability.h"

namespace kvsieve::gpu {

// Work is counted in tiles of this many neighbouring positions.
inline constexpr int kTileShift = 6;
inline constexpr int kTileKeys = 1 << kTileShift;

KVSIEVE_HOST_DEVICE int tiles_of(int length) { return (length + kTileKeys - 1) >> kTileShift; }

// Shorter rows gain less from a split than a second selection costs.
inline constexpr int kMinSplitSize = 192 * 1024;

// The most blocks that share a row.
KVSIEVE_HOST_DEVICE int max_row_parts(int num_jobs, int num_sms) { return greater(num_sms / greater(num_jobs, 1), 1); }

// Of select_kernel. Any numbers give the same result.
struct SelectGrid {
  int blocks = 0;
  int split_blocks = 0;  // among which few long rows are split; at most kMaxBlocks
};

}  // namespace kvsieve::gpu

// The sizes of decode_kernel that its route counts in too.
#pragma once

#include "base/portability.h"
#include "cuda/workspace.h"
#include "select/sizes.h"

namespace kvsieve::gpu {

// The most empty tiles that follow a row in the sequence of a launch.
inline constexpr int kMaxGapTiles = 24;

// A launch posts its cut rows if none is longer than this, and the sequence fits the rows' bins. See PostedRow.
inline constexpr int kMaxPostedRowTiles = 128;
inline constexpr int kTilesInRowBins = kRowBinsBytes / (4 * kTileKeys);
inline constexpr int kMaxPostedTiles = kMaxBlocks * kTilesInRowBins;

// The rows' bins that a launch may need zeros in, either way.
inline int bins_of_decode(int num_rows, int max_length) {
  const int each = ceil_div(lesser(tiles_of(max_length), kMaxPostedRowTiles) + kMaxGapTiles, kTilesInRowBins);
  return lesser(lesser(num_rows, kMaxBlocks) * each, kMaxBlocks);
}

}  // namespace kvsieve::gpu

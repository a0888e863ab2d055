// The sizes of selection that routes and kernels both count in.
#pragma once

#include "base/portability.h"

namespace kvsieve::gpu {

// Work is counted in tiles of this many neighbouring positions.
inline constexpr int kTileShift = 6;
inline constexpr int kTileKeys = 1 << kTileShift;

KVSIEVE_HOST_DEVICE int tiles_of(int length) { return (length + kTileKeys - 1) >> kTileShift; }

inline constexpr int kNumBins = 2048;
inline constexpr int kMaxFinalists = 512;  // the scores of a bin that are ranked without splitting it again

// Of select_kernel. Any numbers give the same result.
struct SelectGrid {
  int blocks = 0;
  int min_split_size = 0;  // of a row that several blocks may share; 0 if none may, as with two blocks on an SM
  int min_piece_size = 0;
};

// The most rows among which select_kernel looks for those to split.
inline constexpr int kMaxPlannedRows = 512;

}  // namespace kvsieve::gpu

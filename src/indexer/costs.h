// How the indexer's work is counted. The route sizes launches by it, and their blocks divide the work by it.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "select/sizes.h"

namespace kvsieve::gpu {

// The rows of one launch.
struct LaunchRows {
  int begin = 0;
  int end = 0;
  int max_unscored_length = 0;  // rows up to this length need no scoring
};

KVSIEVE_HOST_DEVICE int scored_tiles(const LaunchRows& rows, int length) {
  return length > rows.max_unscored_length ? tiles_of(length) : 0;
}

// Of decode_kernel. It bounds the time that a warp takes to add up the lengths, and keeps tile counts within an int.
inline constexpr int kMaxLaunchRows = 1024;

inline constexpr int kMaxGroupRows = 12;
inline constexpr int kUsualGroupRows = 6;  // which the scratch memory is sized for
inline constexpr int kMaxGroupLaunchRows = 4096;

// Costs are in units of the time that the Hopper kernel takes to score one tile for one row.
struct GroupCosts {
  int max_rows = 1;
  // For 1, 2, .. rows: from 1 to kMaxTileCost for each row and tile.
  int four_tiles[kMaxGroupRows] = {};  // NOLINT(*-avoid-c-arrays): kernels read it

  // For index_topk. A unit of cost stands for room to store a tile's scores.
  bool selects = false;
  int max_stored_cost = 0;
  bool splits_rows = false;  // whether several blocks of the kernel after can share a row

  static constexpr int kMaxTileCost = 4;
  static constexpr int kMinShare = 16;
  static constexpr int kStart = 32;      // of a group, before its first tile
  static constexpr int kSelection = 56;  // of a streamed row, beside a part that grows with its tiles

  // It errs high for small groups: if those of a few blocks took longer than planned, all the others would wait.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int of(int rows, int tiles, bool is_streamed) const {
    const int selection = is_streamed ? rows * kSelection + (rows + 2) * (tiles >> 3) : 0;
    return kStart + (tiles * four_tiles[rows - 1] >> 2) + selection;
  }

  // Selecting from a stored row must not take much longer than scoring the launch: a block reads 32 tiles in a unit.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_stored_tiles(int share) const {
    return splits_rows ? INT32_MAX : 4 * share + 2048;
  }

  // The most rows in a launch: their costs must add up within an int.
  static int max_launch_rows(int max_length) {
    const int most = kStart + kSelection + (kMaxTileCost + 1) * tiles_of(max_length);
    return lesser((INT32_MAX / 2) / most, kMaxGroupLaunchRows);
  }
};

// Selecting in a second kernel costs as much as reading a quarter of all tiles, and 32 more in each block.
KVSIEVE_HOST_DEVICE int prefix_gain(int saved_tiles, int all_tiles) { return 4 * saved_tiles - all_tiles; }
KVSIEVE_HOST_DEVICE int min_prefix_gain(int num_blocks) { return 4 * 32 * num_blocks; }

}  // namespace kvsieve::gpu

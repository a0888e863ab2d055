// The CPU back end's unit of work. A query is a (row, head) pair, and a tile is a few queries that share their keys.
#pragma once

#include <array>

#include "attention/params.h"

namespace kvsieve::cpu {

inline constexpr int kTileQueries = 16;

// A tile's keys are always cut into segments at the same positions, and the segments' states are joined in order. So
// no bit of a result depends on which threads took them, or on the rest of the batch.
inline constexpr int kSegmentKeys = 384;

struct QueryTile {
  int request = 0;      // whose keys they are; in sparse attention, a row
  int first_query = 0;  // row * num_heads + head
  int num_queries = 0;
  int length = 0;  // the keys that its last query sees; no other sees more

  [[nodiscard]] int num_segments() const { return ceil_div(length, kSegmentKeys); }
};

// The softmax of a tile's queries over some of their keys, not yet normalised. Uninitialised until clear().
struct alignas(64) SoftmaxState {
  using Lanes = std::array<float, kTileQueries>;

  // Whole steps of every SIMD level. The values past a format's latent ones are never used.
  static constexpr int kDims = round_up(kMaxLatentValues, 12);

  Lanes max;                        // the largest logit, in base 2
  Lanes sum;                        // of 2^(logit - max)
  std::array<Lanes, kDims> values;  // the keys' latent values, summed with those weights

  void clear();

  // Adds the keys of `other`. A query that saw none of them keeps its bits.
  void join(const SoftmaxState& other);

  // Writes the tile's part of the outputs.
  void write(const QueryParams& params, const QueryTile& tile) const;
};

}  // namespace kvsieve::cpu

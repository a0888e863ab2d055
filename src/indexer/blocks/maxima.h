// The first step of index_topk_blocks: each head's maximum in each block of keys, for a slab of rows.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "indexer/params.h"
#include "indexer/ranks/slab.h"
#include "kvsieve/context.h"

namespace kvsieve {

struct BlockPicks {
  int k = 0;
  int shift = 0;  // a block has 1 << shift keys
  KeptEnds keep;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int blocks_in(int length) const { return (length + (1 << shift) - 1) >> shift; }

  // A maximum is finite or -inf, so nothing ties with a block that is kept.
  [[nodiscard]] KVSIEVE_HOST_DEVICE float rank(int block, int num_blocks, float maximum) const {
    return num_blocks <= k || block < keep.first || block >= num_blocks - keep.last ? INFINITY : maximum;
  }
};

// A query is one head of one row, and has one of the slab's lists.
struct BlockMaxima {
  PagedParams indexer;
  UnscaledKeys format;
  BlockPicks picks;
  RankSlab slab;

  BlockMaxima(const IndexerParams& params, BlockPicks block_picks)
      : indexer(static_cast<const PagedParams&>(params)),
        format(params.unscaled),
        picks(block_picks),
        slab{params.num_heads, round_up(picks.blocks_in(params.max_length), 8)} {}

  KVSIEVE_HOST_DEVICE void write_lengths(int row, int blocks) const {
    KVSIEVE_ROLLED
    for (int head = 0; head < indexer.num_heads; ++head) slab.lengths[slab.list_of(row) + head] = blocks;
  }
};

struct BlockOutput {
  std::int32_t* data;
  std::int64_t row_stride;
  std::int64_t head_stride;

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::int32_t* of(int row, int head) const {
    return data + row * row_stride + head * head_stride;
  }
};

namespace gpu {
inline constexpr int kMaxWarpPicks = 32;

// For a k up to that. It takes less time than topk.
void select_few_blocks(const RankSlab& slab, int k, const BlockOutput& out, const Context& context);
}  // namespace gpu

namespace cpu {
void write_maxima(const BlockMaxima& maxima, const Context& context);
}  // namespace cpu

namespace portable {
void write_maxima(const BlockMaxima& maxima, const Context& context);
}  // namespace portable

namespace hopper {
// The sizes that its kernel is compiled for.
inline constexpr int kMaximaDim = 128;
inline constexpr int kMaximaBlockShift = 7;

void write_maxima(const BlockMaxima& maxima, const Context& context);
}  // namespace hopper

}  // namespace kvsieve

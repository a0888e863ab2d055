// One warp's block maxima, with mma.sync.
//
// The queries stay in registers as the product's rows, so that a block's maximum runs within each lane until the block
// ends. Keys come straight from L1, where the other warps of a large group find them too.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "indexer/blocks/maxima.h"
#include "indexer/blocks/queries.cuh"
#include "indexer/portable/unscaled_products.cuh"

namespace kvsieve::portable {

using gpu::Warp;

inline constexpr int kTileQueries = 16;

// Every method is called by the whole warp.
template <bool kIsBfloat16, int kDim, int kTiles>
class WarpScorer {
 public:
  // For the group's queries from `first` on, as many as the tiles hold.
  __device__ WarpScorer(const BlockMaxima& maxima, const gpu::GroupPart& group, int first)
      : maxima_(maxima), line_(TableLine{maxima.indexer.table[group.keys.line]}) {
    first_query_ = maxima.slab.list_of(group.first_row) + first + Warp::lane() / 4;
    int longest = 0;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      const gpu::GroupQuery query(maxima.indexer, group, first + Warp::lane() / 4 + 8 * i);
      lengths_[i] = query.length;
      longest = greater(longest, lengths_[i]);
#pragma unroll
      for (int run = 0; run < kRuns; ++run) queries_[i][run] = load_run(query.values, run * kRunBytes);
    }
    longest_ = __reduce_max_sync(Warp::kAll, longest);
  }

  __device__ void write(int begin_block, int end_block) const {
    const PagedCache& cache = maxima_.indexer.cache;
    const int shift = maxima_.picks.shift;
    const int end = lesser(end_block << shift, longest_);
    const auto slot_at = [&](int position) { return position < end ? line_.slot(cache, position) : -1; };
    float best[2 * kTiles];
#pragma unroll
    for (float& value : best) value = -INFINITY;

    int position = begin_block << shift;
    int slot = slot_at(position + Warp::lane());
#pragma unroll 1
    for (; position < end; position += Warp::kThreads) {
      const unsigned seen = __ballot_sync(Warp::kAll, slot >= 0);
      int next_slot = -1;
#pragma unroll
      for (int first = 0; first < Warp::kThreads; first += 8 * kOctets) {
        uint4 keys[kOctets][kRuns];
#pragma unroll
        for (int o = 0; o < kOctets; ++o) load(Warp::from_lane(slot, first + 8 * o + Warp::lane() / 4), keys[o]);
        if (first == 0) next_slot = prefetched(slot_at(position + Warp::kThreads + Warp::lane()));
#pragma unroll
        for (int o = 0; o < kOctets; ++o) score(keys[o], position, first + 8 * o, seen, best);
      }
      slot = next_slot;
      const int next = position + Warp::kThreads;
      if (next >= end || next >> shift != position >> shift) end_block_of(position >> shift, best);
    }
  }

 private:
  static constexpr int kBytes = kIsBfloat16 ? 2 * kDim : kDim;
  static constexpr int kRuns = kBytes / kRunBytes;
  static constexpr int kOctets = lesser(kTiles > 1 ? 8 / kRuns : 16 / kRuns, 4);  // of keys, loaded at once

  __device__ void load(int slot, uint4 (&key)[kRuns]) const {
    const std::uint8_t* values = slot >= 0 ? maxima_.format.values(maxima_.indexer.cache, slot) : nullptr;
#pragma unroll
    for (int run = 0; run < kRuns; ++run) key[run] = load_run(values, run * kRunBytes);
  }

  __device__ int prefetched(int slot) const {
#pragma unroll
    for (int byte = 0; byte < kBytes; byte += ptx::kLineBytes) {
      if (slot >= 0) ptx::prefetch_to_l2(maxima_.format.values(maxima_.indexer.cache, slot) + byte);
    }
    return slot;
  }

  // Eight keys, from `first` on among the 32 at `position`. `seen` has a bit for each of those.
  __device__ void score(const uint4 (&key)[kRuns], int position, int first, unsigned seen,
                        float (&best)[2 * kTiles]) const {
    float sums[kTiles][4] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
#pragma unroll
      for (int t = 0; t < kTiles; ++t) {
        add_run<kIsBfloat16>(sums[t], queries_[2 * t][run], queries_[2 * t + 1][run], key[run]);
      }
    }
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int own = first + Warp::lane() % 4 * 2 + side;
      const int seen_position = (seen >> own & 1U) != 0 ? position + own : INT32_MAX;
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const float sum = sums[i / 2][i % 2 * 2 + side];
        if (seen_position < lengths_[i] && fabsf(sum) < INFINITY) best[i] = fmaxf(best[i], sum);
      }
    }
  }

  __device__ void end_block_of(int block, float (&best)[2 * kTiles]) const {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      float maximum = fmaxf(best[i], __shfl_xor_sync(Warp::kAll, best[i], 1));
      maximum = fmaxf(maximum, __shfl_xor_sync(Warp::kAll, maximum, 2));
      const int num_blocks = maxima_.picks.blocks_in(lengths_[i]);
      ptx::store_if(Warp::lane() % 4 == 0 && block < num_blocks, maxima_.slab.ranks_of(first_query_ + 8 * i) + block,
                    maxima_.picks.rank(block, num_blocks, maximum));
      best[i] = -INFINITY;
    }
  }

  const BlockMaxima& maxima_;
  TableLine line_;
  int first_query_;  // of this lane, whose others follow 8 apart
  int longest_;
  int lengths_[2 * kTiles];
  uint4 queries_[2 * kTiles][kRuns];
};

}  // namespace kvsieve::portable

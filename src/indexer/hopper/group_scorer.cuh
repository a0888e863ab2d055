// Scores a group of rows with wgmma, reading each key once.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/hopper/group_products.cuh"
#include "indexer/hopper/key_pipeline.cuh"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

// By the team, for some positions of a row. The products leave rare cases to this: unseen keys, and FP4 that they
// cannot express.
template <class Format>
__device__ __forceinline__ void mend_scores(const IndexerParams& params, int row, const TableLine& line, int begin,
                                            int end, float* scores) {
#pragma unroll 1
  for (int first = begin; first < Warp::uniform(end); first += Team::kThreads) {
    const int position = first + Team::thread();
    const int slot = position < end ? line.slot(params.cache, position) : -1;
    float score = slot >= 0 ? scores[position] : -INFINITY;
    if constexpr (Format::kHasBlockScales) score = gpu::settle_fp4_score(params, row, slot, score);
    if (position < end) scores[position] = score;
  }
}

// The team's last warpgroup loads the keys for the other three.
template <class Format, int kHeads>
class GroupScorer {
  static constexpr int kLoadWarps = kWarpgroupWarps;
  static constexpr int kStages = 12 * Format::kDim / Format::kValueBytes;
  static constexpr int kLeastFullRows = 6;  // the scratch memory may hold groups to so many
  static constexpr int kFewScores = 48 << 20;
  using Keys = KeyPipeline<Format, kStages>;
  using Products = std::conditional_t<Format::kHasNibbles, DealtTiles<Format, kHeads>, DealtRows<Format, kHeads>>;

 public:
  static constexpr std::size_t kMaxSharedBytes = kSharedBytesLimit;

  using Params = KeySource;
  static gpu::GroupCosts costs(const IndexerParams& params) {
    gpu::GroupCosts costs = Products::costs();
    // So few scores are stored, and then larger groups do not slow their selection.
    const bool has_few_scores = std::int64_t{params.num_rows} * params.expected_length <= kFewScores;
    costs.max_rows = has_few_scores ? kGroupWarpgroups * kProductRows<kHeads> : Products::max_rows(params);
    return costs;
  }

  struct Storage {
    typename Products::Storage products;
    typename Keys::Storage keys;
  };
  static constexpr std::size_t kSpareBytes = offsetof(Storage, keys) + offsetof(typename Keys::Storage, filled);

  __device__ GroupScorer(Storage& storage, const IndexerParams& params, const Params& source)
      : storage_(storage), params_(params), keys_(storage.keys, params, source) {}

  __device__ void init() { keys_.init(Products::kReleases); }

  template <class Span>
  __device__ void score(const Span& span, int begin_tile, int end_tile, OutputRows<float> target) {
    ptx::fence_async_proxy();  // the copy engine writes next where the team has been
    Team::sync();
    const int warp = Warp::uniform_index();
    bool needs_mending = false;
    if (warp < kGroupWarpgroups * kWarpgroupWarps) {
      const int warpgroup = warp / kWarpgroupWarps;
      needs_mending = Products::run(
          GroupTask<Keys, Span>{params_, keys_, span, target, warpgroup, begin_tile, end_tile, tiles_done_},
          storage_.products);
    } else {
      const int turn = warp - kGroupWarpgroups * kWarpgroupWarps;
      auto cursor = Keys::Cursor::after(tiles_done_ + turn);
      // Keys that stay in L2 push out the scores, so they do only if their request most likely has another group.
      const bool has_long_requests = params_.num_rows > std::int64_t{span.num_rows} * params_.num_requests;
      const bool is_full = span.num_rows >= lesser(Products::max_rows(params_), kLeastFullRows);
      const bool is_read_once = !params_.is_flat() && !(is_full && has_long_requests);
      needs_mending = keys_.fill({span.line, begin_tile + turn, end_tile, kLoadWarps,
                                  lesser(span.max_length, end_tile * kTileKeys), is_read_once},
                                 cursor);
      // The ring is still full.
      if (end_tile == span.end_tile) prefetch_queries(span.row + span.num_rows, turn);
    }
    tiles_done_ = (tiles_done_ + end_tile - begin_tile) % (2 * kStages);
    // The sync orders the writing of the scores before their mending and their use.
    if (Warp::uniform(Team::sync_any(needs_mending)) == 0) return;
#pragma unroll 1
    for (int member = 0; member < span.num_rows; ++member) {
      mend_scores<Format>(params_, span.row_of(member), span.line, begin_tile * kTileKeys,
                          lesser(span.lengths[member], end_tile * kTileKeys), target.row(member));
    }
    Team::sync();  // they are mended
  }

 private:
  // The next group most likely has the next rows.
  __device__ void prefetch_queries(int first_row, int turn) const {
    const int stop = first_row + lesser(Products::max_rows(params_), params_.num_rows - first_row);
#pragma unroll 1
    for (int row = first_row + turn; row < stop; row += kLoadWarps) {
#pragma unroll 1
      for (int head = Warp::lane(); head < params_.num_heads; head += Warp::kThreads) {
        ptx::prefetch_to_l2(params_.query(row, head));
        ptx::prefetch_to_l2(params_.query(row, head) + Format::kValueBytes / 2);
        if (params_.weights != nullptr) ptx::prefetch_to_l2(gpu::weight_address(params_, row, head));
      }
    }
  }

  Storage& storage_;
  const IndexerParams& params_;
  Keys keys_;
  int tiles_done_ = 0;  // modulo two turns of the ring
};

}  // namespace kvsieve::hopper

// Scores a group of rows with wgmma, reading each key once.
#pragma once

#include <cstddef>
#include <type_traits>

#include "cuda/ptx/sm90.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/hopper/group_products.cuh"
#include "indexer/hopper/key_pipeline.cuh"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

// The team's last warpgroup loads the keys for the other three.
template <class Format, int kHeads>
class GroupScorer {
  static constexpr int kLoadWarps = kWarpgroupWarps;
  static constexpr int kStages = 12 * Format::kDim / Format::kValueBytes;
  static constexpr int kMaxRows = kGroupWarpgroups * kProductRows<kHeads>;
  using Keys = KeyPipeline<Format, kStages>;
  using Products = std::conditional_t<Format::kHasNibbles, DealtTiles<Format, kHeads>, DealtRows<Format, kHeads>>;

 public:
  static constexpr std::size_t kMaxSharedBytes = kSharedBytesLimit;

  using Params = KeySource;
  static gpu::GroupCosts costs(const IndexerParams& /*params*/) { return Products::costs(); }

  struct Storage {
    ProductQueries<Format, kHeads> queries[kGroupWarpgroups];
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
    if (warp < kGroupWarpgroups * kWarpgroupWarps) {
      const int warpgroup = warp / kWarpgroupWarps;
      Products::run(GroupTask<Keys, Span>{params_, keys_, span, target, warpgroup, begin_tile, end_tile, tiles_done_},
                    storage_.queries);
    } else {
      const int turn = warp - kGroupWarpgroups * kWarpgroupWarps;
      auto cursor = Keys::Cursor::after(tiles_done_ + turn);
      // Keys that stay in L2 push out the scores, so they do only if their request most likely has another group.
      const bool has_long_requests = ceil_div(params_.num_rows, kMaxRows) > params_.num_requests;
      const bool is_read_once = !params_.is_flat() && !(span.num_rows == kMaxRows && has_long_requests);
      keys_.fill({span.line, begin_tile + turn, end_tile, kLoadWarps, lesser(span.max_length, end_tile * kTileKeys),
                  is_read_once},
                 cursor);
      // The ring is still full.
      if (end_tile == span.end_tile) prefetch_queries(span.row + span.num_rows, turn);
    }
    tiles_done_ = (tiles_done_ + end_tile - begin_tile) % (2 * kStages);
    Team::sync();  // the scores are written
  }

 private:
  // The next group most likely has the next rows.
  __device__ void prefetch_queries(int first_row, int turn) const {
    const int stop = first_row + lesser(kMaxRows, params_.num_rows - first_row);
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

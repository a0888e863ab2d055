// Scores one row at a time with wgmma.
#pragma once

#include <cmath>
#include <cstddef>

#include "cuda/device.h"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/hopper/key_pipeline.cuh"
#include "indexer/hopper/operands.cuh"

namespace kvsieve::hopper {

using gpu::RowSpan;
using gpu::Team;

inline constexpr std::size_t kSharedBytesLimit = 227 * 1024;

// The team's four warpgroups take the block's tiles in turn; so do the warps that load them.
template <class Format, int kHeads>
class Scorer {
  // One warp takes longer to ask for a tile than FP4 takes to arrive, or FP8 from L2. A short share of FP8 ends sooner
  // with one all the same.
  static constexpr int kLoadWarps = Format::kHasNibbles ? 4 : 2;
  static constexpr int kShortShareTiles = Format::kHasNibbles ? 0 : 256;
  using Keys = KeyPipeline<Format, Format::kHasNibbles ? 16 : 12>;
  static constexpr int kWarpgroups = Team::kWarps / kWarpgroupWarps;
  static constexpr int kHeadsPerProduct = lesser(kHeads, 64);

 public:
  static constexpr Backend kBackend = Backend::kHopper;
  static constexpr int kThreads = Team::kThreads + kLoadWarps * Warp::kThreads;
  static constexpr std::size_t kMaxSharedBytes = kSharedBytesLimit;
  static constexpr std::size_t kLeastSharedBytes = kMaxSharedBytes;

  using Params = KeySource;
  static Params make_params(const IndexerParams& params) { return make_key_source(params); }

  struct Storage {
    QueryOperand<Format, kHeads, 1> query;
    typename Keys::Storage keys;
  };

  __device__ Scorer(Storage& storage, const PagedParams& params, const Params& source)
      : storage_(storage), params_(params), keys_(storage.keys, params, source) {
    const int warp = Warp::uniform_index();
    turn_ = warp < Team::kWarps ? warp / kWarpgroupWarps : warp - Team::kWarps;
    cursor_.stage = turn_;
  }

  __device__ void init() {
    keys_.init(kWarpgroupWarps);
    __syncthreads();  // the ring's barriers are initialised
  }

  __device__ void load(gpu::Share& share) {
    while (true) {
      const RowSpan span = share.next();
      const bool is_short = kShortShareTiles > 0 && span.share_tiles < kShortShareTiles;
      const int warps = is_short && !keys_.copies_words() ? 1 : kLoadWarps;
      if (span.empty() || turn_ >= warps) return;
      const TableLine line = params_.table_line(span.row);
      keys_.fill({line, span.begin_tile + turn_, span.end_tile, warps, span.end_position(), true}, cursor_);
      turn_ = (span.begin_tile + turn_ - span.end_tile) & (warps - 1);
    }
  }

  __device__ void start_row(int row) {
    storage_.query.template load<Team::kThreads>(params_, [&](int) { return row; }, Team::thread());
    Team::sync();
  }

  template <class Take>
  __device__ void score(const RowSpan& span, int begin_tile, int end_tile, Take take) {
    const bool answers = Warp::lane() % 4 < 2;
    const HeldKeys held(keys_);
    const HeldOperand query(storage_.query.columns_from(0));
    int tile = begin_tile + turn_;
#pragma unroll 1
    for (; tile < end_tile; tile += kWarpgroups, cursor_.advance(kWarpgroups)) {
      keys_.wait_until_filled(cursor_);
      const int position = tile * kTileKeys + own_key();
      const int slot = keys_.slot(cursor_, own_key()) | (span.length - 1 - position) >> 31;  // -1 past the end
      float score = score_tile(held, query);
      if constexpr (Format::kHasBlockScales)
        score = gpu::settle_fp4_score(params_, span.row, answers ? slot : -1, score);
      if (answers) take(position, slot, slot >= 0 ? score : -INFINITY);
    }
    turn_ = tile - end_tile;
  }

 private:
  // The score of own_key() in the current tile, which it releases.
  __device__ float score_tile(const HeldKeys<Keys>& held, HeldOperand query) {
    const KeyOperand<Format> keys(keys_, cursor_, held);
    HeadSum<Format, 1> sum;
#pragma unroll
    for (int first_head = 0; first_head < kHeads; first_head += kHeadsPerProduct) {
      float dots[kHeadsPerProduct / 2];
      start_product(dots, keys.values, query.shifted<kHeadsPerProduct * Format::kDim>(first_head / kHeadsPerProduct));
      float4 weights[kHeadsPerProduct / 16];
#pragma unroll
      for (int i = 0; i < kHeadsPerProduct / 16; ++i) weights[i] = storage_.query.weights(first_head + 16 * i);
      finish_product(dots);
      if (first_head + kHeadsPerProduct == kHeads) keys_.release(cursor_, 1);
#pragma unroll
      for (int i = 0; i < kHeadsPerProduct / 16; ++i) sum.add(dots + 8 * i, weights[i]);
    }
    return sum.total(sum.parts()) * keys.scale;
  }

  Storage& storage_;
  const PagedParams& params_;
  Keys keys_;
  typename Keys::Cursor cursor_;  // the next tile of this warpgroup or loading warp
  int turn_;                      // how many tiles go to the others before it
};

}  // namespace kvsieve::hopper

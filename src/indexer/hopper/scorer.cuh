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
    if constexpr (Format::kHasNibbles) {
      turn_ = score_fp4(span, begin_tile + turn_, end_tile, take) - end_tile;
    } else {
      turn_ = score_fp8(span, begin_tile + turn_, end_tile, take) - end_tile;
    }
  }

 private:
  // These take the warpgroup's tiles from `tile` on, and return its next.
  template <class Take>
  __device__ int score_fp8(const RowSpan& span, int tile, int end_tile, Take take) {
    const HeldKeys held(keys_, own_key());
    const HeldOperand query(storage_.query.columns_from(0));
#pragma unroll 1
    for (; tile < end_tile; tile += kWarpgroups, cursor_.advance(kWarpgroups)) {
      keys_.wait_until_filled(cursor_);
      const int position = tile * kTileKeys + own_key();
      const int slot = slot_of(span, position, held.own.box_slot(cursor_));
      const float scale = held.own.scale(cursor_);
      const float score = sum_heads(held.values(cursor_), query, [&] { keys_.release(cursor_, 1); }) * scale;
      if (Warp::lane() % 4 < 2) take(position, slot, slot >= 0 ? score : -INFINITY);
    }
    return tile;
  }

  // Unpacking leaves few instructions to spare. So the last steps are taken for two tiles at once, which gives every
  // lane a key.
  template <class Take>
  __device__ int score_fp4(const RowSpan& span, int tile, int end_tile, Take take) {
    const typename Keys::KeyView own = keys_.template view<true>(own_key());
    const HeldOperand query(storage_.query.columns_from(0));
    const Fp4Reader<Keys> reader(keys_);
    const bool is_later = Warp::lane() % 4 >= 2;
    const int own_position = Warp::held(own_key() + (is_later ? kWarpgroups * kTileKeys : 0));
    const int stop = Warp::uniform(end_tile);

    float sum = 0.0F;
    int top = 0;
    int box_slot = 0;
    const auto take_tile = [&](bool is_own) {
      keys_.wait_until_filled(cursor_);
      if (is_own) box_slot = own.box_slot(cursor_);
      const UnpackedKeys keys = reader.unpack(cursor_);
      keys_.release(cursor_, 1);
      cursor_.advance(kWarpgroups);
      tile += kWarpgroups;
      const float total = sum_heads(keys.values, query, [] {});
      if (is_own) {
        sum = total;
        top = keys.own_top();
      }
    };

#pragma unroll 1
    while (tile < stop) {
      const int position = tile * kTileKeys + own_position;
      take_tile(true);
      if (tile < stop) take_tile(is_later);
      const bool answers = position < stop * kTileKeys;
      const int slot = slot_of(span, position, box_slot);
      const float score =
          gpu::settle_fp4_score(params_, span.row, answers ? slot : -1, sum * gpu::Fp4Scales::factor(top));
      if (answers) take(position, slot, slot >= 0 ? score : -INFINITY);
    }
    return tile;
  }

  // Of own_key(); -1 if it is unseen or past the row's end.
  __device__ int slot_of(const RowSpan& span, int position, int box_slot) const {
    return keys_.slot(box_slot, own_key()) | (span.length - 1 - position) >> 31;
  }

  // For own_key(). Calls after_products() once the tensor cores have read the values.
  template <class Values, class Then>
  __device__ float sum_heads(const Values& values, HeldOperand query, Then after_products) const {
    HeadSum<Format, 1> sum;
#pragma unroll
    for (int first_head = 0; first_head < kHeads; first_head += kHeadsPerProduct) {
      float dots[kHeadsPerProduct / 2];
      start_product(dots, values, query.shifted<kHeadsPerProduct * Format::kDim>(first_head / kHeadsPerProduct));
      float4 weights[kHeadsPerProduct / 16];
#pragma unroll
      for (int i = 0; i < kHeadsPerProduct / 16; ++i) weights[i] = storage_.query.weights(first_head + 16 * i);
      finish_product(dots);
      if (first_head + kHeadsPerProduct == kHeads) after_products();
#pragma unroll
      for (int i = 0; i < kHeadsPerProduct / 16; ++i) sum.add(first_head + 16 * i, dots + 8 * i, weights[i]);
    }
    return sum.total(sum.parts());
  }

  Storage& storage_;
  const PagedParams& params_;
  Keys keys_;
  typename Keys::Cursor cursor_;  // the next tile of this warpgroup or loading warp
  int turn_;                      // how many tiles go to the others before it
};

}  // namespace kvsieve::hopper

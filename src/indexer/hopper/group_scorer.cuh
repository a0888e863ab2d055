// Scores a group of rows with wgmma, reading each key once.
#pragma once

#include <cmath>
#include <cstddef>

#include "common/ptx_sm90.cuh"
#include "common/team.cuh"
#include "common/wgmma.cuh"
#include "indexer/gpu/fp4.cuh"
#include "indexer/gpu/group_schedule.cuh"
#include "indexer/hopper/key_pipeline.cuh"
#include "indexer/hopper/operands.cuh"
#include "indexer/hopper/scorer.cuh"

namespace kvsieve::hopper {

// Three warpgroups each hold one product's rows, so that the tensor cores work for one while the others sum their
// heads. A group that needs only one product has them take its tiles in turn. The fourth loads the keys.
template <KeyFormat kFormat, int kHeads>
class GroupScorer {
  static constexpr int kLoadWarps = kWarpgroupWarps;
  static constexpr int kStages = 12 * kHeadDim / value_bytes(kFormat);
  using Keys = KeyPipeline<kFormat, kStages, kLoadWarps>;
  static constexpr bool kIsFp4 = kFormat == KeyFormat::kFp4;
  static constexpr int kWarpgroups = 3;
  static constexpr int kRowsEach = kHeads > 64 ? 1 : 2;
  static constexpr int kMaxRows = kWarpgroups * kRowsEach;
  using Query = QueryOperand<kFormat, kHeads, kRowsEach>;
  using Sum = HeadSum<kFormat>;

  // Shared equally by the warps of one, two or three warpgroups.
  static constexpr int kReleasesPerWarp = 6;

 public:
  static constexpr std::size_t kMaxSharedBytes = kSharedBytesLimit;

  using Params = KeySource;
  static Params make_params(const IndexerParams& params) { return make_key_source(params); }

  // Memory binds a tile for one product only when most blocks have such tiles, and then no split would be faster.
  static gpu::GroupCosts costs(const IndexerParams& /*params*/) {
    gpu::GroupCosts costs{.max_rows = kMaxRows};
    for (int rows = 1; rows <= kMaxRows; ++rows) costs.tile[rows - 1] = 2 * ceil_div(rows, kRowsEach);
    return costs;
  }

  struct Storage {
    Query queries[kWarpgroups];
    typename Keys::Storage keys;
  };
  static constexpr std::size_t kSpareBytes = offsetof(Storage, keys) + offsetof(typename Keys::Storage, filled);

  __device__ GroupScorer(Storage& storage, const IndexerParams& params, const Params& source)
      : storage_(storage), params_(params), keys_(storage.keys, params, source) {}

  __device__ void init() { keys_.init(kReleasesPerWarp * kWarpgroupWarps); }

  template <class Span>
  __device__ void score(const Span& span, int begin_tile, int end_tile, OutputRows<float> target) {
    ptx::fence_async_proxy();  // the copy engine writes next where the team has been
    Team::sync();
    // The shuffle tells the compiler that this is the same in all lanes.
    const int warp = Warp::from_lane(Warp::index(), 0);
    if (warp < kWarpgroups * kWarpgroupWarps) {
      drain(span, warp / kWarpgroupWarps, begin_tile, end_tile, target);
    } else {
      const int turn = warp - kWarpgroups * kWarpgroupWarps;
      auto cursor = Keys::Cursor::after(tiles_done_ + turn);
      // A group that is not full is most likely all of its request.
      const bool is_read_once = span.num_rows < kMaxRows && !params_.is_flat();
      keys_.fill({span.line, begin_tile + turn, end_tile, lesser(span.max_length, end_tile * kTileKeys), is_read_once},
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
        ptx::prefetch_to_l2(params_.query(row, head) + value_bytes(kFormat) / 2);
        ptx::prefetch_to_l2(gpu::weight_address(params_, row, head));
      }
    }
  }

  template <class Span>
  __device__ void drain(const Span& span, int warpgroup, int begin_tile, int end_tile, OutputRows<float> target) {
    const int num_rows = Warp::from_lane(span.num_rows, 0);
    const bool takes_turns = num_rows <= kRowsEach;
    const int first_member = takes_turns ? 0 : warpgroup * kRowsEach;
    const bool has_rows = first_member < num_rows;
    Query& query = storage_.queries[warpgroup];
    if (has_rows) {
      const auto row_at = [&](int i) { return span.row_of(lesser(first_member + i, num_rows - 1)); };
      query.template load<kWarpgroupThreads>(params_, row_at, Team::thread() % kWarpgroupThreads);
    }
    ptx::named_barrier<2, kWarpgroups * kWarpgroupThreads>();
    if (!has_rows) return;

    // FP4 needs these registers for the keys.
    float4 weights[Query::kColumns / 16];
#pragma unroll
    for (int i = 0; i < Query::kColumns / 16 && !kIsFp4; ++i) weights[i] = query.weights(16 * i);

    const int own_member = Warp::lane() / 2 % 2;
    const int member = first_member + own_member;
    const int length = own_member < kRowsEach && member < num_rows ? span.lengths[member] : 0;
    const int releases = takes_turns ? kReleasesPerWarp : kReleasesPerWarp / (num_rows > 2 * kRowsEach ? 3 : 2);
    const int step = Warp::from_lane(takes_turns ? kWarpgroups : 1, 0);
    const int turn = takes_turns ? warpgroup : 0;
    const int position = (begin_tile + turn) * kTileKeys + own_key();
    float* score_address = target.row(member) + position;
    int keys_left = length - position;

    // A tile's last steps, and the wait for the next tile, go behind the start of a product. FP4 may call a function in
    // them, which no product may be under way for.
    constexpr bool kDefers = !kIsFp4;
    float2 parts[kRowsEach] = {};
    float scale = 0.0F;
    int slot = -1;
    bool is_within = false;
    const auto finish_tile = [&] {
      float score = (kRowsEach == 1 ? Sum::total(parts[0]) : Sum::totals(parts[0], parts[kRowsEach - 1])) * scale;
      if constexpr (kIsFp4) score = gpu::settle_fp4_score(params_, span.row_of(member), is_within ? slot : -1, score);
      score = slot >= 0 ? score : -INFINITY;
      if (is_within) *score_address = score;
      score_address += step * kTileKeys;
    };
    if (kDefers) score_address -= step * kTileKeys;

    auto cursor = Keys::Cursor::after(tiles_done_ + turn);
    const int first_tile = begin_tile + turn;
    if (first_tile < end_tile) keys_.wait_until_filled(cursor);
#pragma unroll 1
    for (int tile = first_tile; tile < end_tile; tile += step) {
      const KeyOperand<kFormat> keys(keys_, cursor);
      float dots[Query::kColumns / 2];
      start_product(dots, keys.values, query.columns_from(0));
      const auto current = cursor;
      cursor.advance(step);
      if (tile + step < end_tile) keys_.wait_until_filled(cursor);
      if (kDefers) finish_tile();
      scale = keys.scale;
      slot = kIsFp4 ? keys_.slot(current, own_key()) : keys_.box_slot(current, own_key());
      is_within = keys_left > 0;
      keys_left -= step * kTileKeys;
      finish_product(dots);
      keys_.release(current, releases);

      Sum sums[kRowsEach];
#pragma unroll
      for (int i = 0; i < Query::kColumns / 16; ++i) {
        sums[16 * i / kHeads].add(dots + 8 * i, kIsFp4 ? query.weights(16 * i) : weights[i]);
      }
#pragma unroll
      for (int i = 0; i < kRowsEach; ++i) parts[i] = sums[i].parts();
      if (!kDefers) finish_tile();
    }
    if (kDefers) finish_tile();
  }

  Storage& storage_;
  const IndexerParams& params_;
  Keys keys_;
  int tiles_done_ = 0;  // modulo two turns of the ring
};

}  // namespace kvsieve::hopper

// Splits a batch evenly over the blocks, on the device, from the lengths alone.
//
// The tiles of all rows that need scoring form one sequence, and block b takes the b-th share of it, whatever rows that
// cuts. One warp of each block works the share out, so there is no plan step.
#pragma once

#include "base/portability.h"
#include "cuda/team.cuh"
#include "indexer/costs.h"
#include "indexer/decode/sizes.h"
#include "indexer/params.h"
#include "select/sizes.h"

namespace kvsieve::gpu {

// Empty tiles after each row stand for the time that it takes to finish one. A small share has no stream of keys to
// hide that time behind, so there the gap is wide enough to keep most blocks to one row.
KVSIEVE_HOST_DEVICE int row_gap_tiles(int total_tiles, int num_blocks) {
  return total_tiles > 64 * num_blocks ? 20 : lesser(2 + (total_tiles >> 6), kMaxGapTiles);
}

// Smaller shares would only add pieces to merge.
inline constexpr int kMinShareTiles = 2;

// By the whole block. Where the host cannot tell decode from prefill it launches both ways, and this decides.
__device__ inline bool has_request_of_several_rows(const PagedParams& params) {
  bool found = false;
#pragma unroll 4
  for (int request = static_cast<int>(threadIdx.x); request < params.num_requests; request += blockDim.x) {
    found |= params.q_indptr[request + 1] > params.q_indptr[request] + 1;
  }
  return __syncthreads_or(found) != 0;
}

// The part of a row that is in this block's share.
struct RowSpan {
  int row;
  int length;
  int row_start;  // where the row's first tile is in the sequence
  int share_tiles;
  int begin_tile;
  int end_tile;
  bool ends_share;

  __device__ bool empty() const { return begin_tile >= end_tile; }
  __device__ int num_keys() const { return (end_tile - begin_tile) * kTileKeys; }
  __device__ int end_position() const { return lesser(length, end_tile * kTileKeys); }
  __device__ bool is_whole_row() const { return begin_tile == 0 && end_tile == tiles_of(length); }

  // The row's pieces are in so many blocks from this one on.
  __device__ int first_block() const { return static_cast<unsigned>(row_start) / share_tiles; }
  __device__ int num_pieces() const { return (row_start + tiles_of(length) - 1U) / share_tiles - first_block() + 1; }
};

// The same in every block.
struct alignas(16) DecodePlan {
  int total_tiles = 0;  // of the sequence
  int share_tiles = 0;
  int max_row_tiles = 0;
};

// Yields the block's spans in order. Used by one whole warp, whose lanes hold a window of 32 rows.
class Share {
 public:
  __device__ Share(const PagedParams& params, const LaunchRows& rows) : params_(params), rows_(rows) {}

  __device__ void start() {
    live_ = params_.live_rows();
    live_.end = lesser(live_.end, rows_.end);

    // Each lane adds up a run of rows.
    const int run = (rows_.end - rows_.begin + Warp::kThreads - 1) >> 5;
    const int first = rows_.begin + Warp::lane() * run;
    length_ = length_of(first);
    int tiles = scored_tiles(rows_, length_);
    int scored_rows = tiles > 0;
    int most = tiles;
#pragma unroll 1
    for (int i = 1; i < run; ++i) {
      const int more = scored_tiles(rows_, length_of(first + i));
      tiles += more;
      scored_rows += more > 0;
      most = greater(most, more);
    }
    const int total_tiles = Warp::sum(tiles);
    if (total_tiles == 0) return;

    gap_ = row_gap_tiles(total_tiles, static_cast<int>(gridDim.x));
    const int own = tiles + gap_ * scored_rows;
    const int total = Warp::sum(own) - gap_;
    through_ = Warp::inclusive_sum(own);
    plan_ = {total, greater(static_cast<int>(ceil_div(static_cast<unsigned>(total), gridDim.x)), kMinShareTiles),
             __reduce_max_sync(Warp::kAll, most)};
    next_ = static_cast<int>(blockIdx.x) * plan_.share_tiles;
    end_ = lesser(next_ + plan_.share_tiles, total);
    window_row_ = rows_.begin;
    if (run == 1 || next_ >= end_) return;

    const int lane = Warp::first(through_ > next_);
    move_window(rows_.begin + lane * run, Warp::from_lane(through_ - own, lane));
  }

  __device__ const DecodePlan& plan() const { return plan_; }

  // An empty span ends the share.
  __device__ RowSpan next() {
    RowSpan span{};
    while (next_ < end_) {
      const int tiles = scored_tiles(rows_, length_);
      const int lane = Warp::first(tiles > 0 && through_ - gap_ > next_);
      if (lane >= 0) {
        span.row = window_row_ + lane;
        span.length = Warp::from_lane(length_, lane);
        span.row_start = Warp::from_lane(through_ - gap_ - tiles, lane);
        span.share_tiles = plan_.share_tiles;
        span.begin_tile = greater(next_ - span.row_start, 0);
        span.end_tile = lesser(end_ - span.row_start, tiles_of(span.length));
        next_ = span.row_start + tiles_of(span.length) + gap_;
        span.ends_share = next_ >= end_;
        break;
      }
      move_window(window_row_ + Warp::kThreads, Warp::from_lane(through_, Warp::kThreads - 1));
    }
    return span;
  }

 private:
  __device__ int length_of(int row) const { return params_.raw_length(row, live_).clamped(params_.max_length); }

  __device__ void move_window(int first_row, int first_tile) {
    window_row_ = first_row;
    length_ = length_of(first_row + Warp::lane());
    const int tiles = scored_tiles(rows_, length_);
    through_ = first_tile + Warp::inclusive_sum(tiles > 0 ? tiles + gap_ : 0);
  }

  const PagedParams& params_;
  const LaunchRows& rows_;
  RowRange live_;
  int gap_ = 0;
  DecodePlan plan_;
  int next_ = 0;  // the rest of the share, in the sequence
  int end_ = 0;
  int window_row_ = 0;
  int length_ = 0;   // of this lane's row in the window
  int through_ = 0;  // where its gap ends in the sequence
};

// Spreads work that needs no scoring over all team warps of the grid: calls visit(row, begin, end) in whole warps, for
// parts of 0 .. width that start at multiples of 128.
class RowParts {
 public:
  RowParts() = default;
  RowParts(int num_rows, std::int64_t width, int num_blocks) : width_(width) {
    while (num_rows << (shift_ + 1) <= num_blocks * Team::kWarps && std::int64_t{kGrain} << shift_ < width) ++shift_;
    part_width_ = round_up<std::int64_t>(ceil_div(width, std::int64_t{1} << shift_), kGrain);
  }

  template <class Visit>
  __device__ void for_each(const LaunchRows& rows, Visit visit) const {
#pragma unroll 1
    for (int part = first_part(); part < (rows.end - rows.begin) << shift_; part += gridDim.x * Team::kWarps) {
      const std::int64_t begin = (part & ((1 << shift_) - 1)) * part_width_;
      if (begin < width_) visit(rows.begin + (part >> shift_), begin, lesser(begin + part_width_, width_));
    }
  }

 private:
  static constexpr int kGrain = 128;

  // The last blocks have the least to score.
  __device__ static int first_part() { return (Warp::index() + 1) * gridDim.x - 1 - blockIdx.x; }

  std::int64_t width_ = 0;
  std::int64_t part_width_ = 0;
  int shift_ = 0;  // a row has 1 << shift_ parts
};

}  // namespace kvsieve::gpu

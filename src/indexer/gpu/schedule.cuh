// Splits a batch evenly over the blocks, on the device, from the lengths alone.
//
// The tiles of all rows that need scoring form one sequence, and block b takes the b-th share of it, whatever rows that
// cuts. One warp of each block works the share out, so there is no plan step.
#pragma once

#include "common/portability.h"
#include "common/team.cuh"
#include "indexer/params.h"
#include "select/row_pieces.cuh"

namespace kvsieve::gpu {

// A warp keeps one sum in each lane for a window of 32 rows. This also keeps tile counts within an int.
inline constexpr int kMaxLaunchRows = Warp::kThreads * Warp::kThreads;

// Empty tiles after each row stand for its fixed cost, so that no block gets very many tiny rows.
inline constexpr int kRowGapTiles = 2;

// Smaller shares would only add pieces to merge.
inline constexpr int kMinShareTiles = 2;

// The rows of one launch.
struct LaunchRows {
  int begin = 0;
  int end = 0;
  int max_unscored_length = 0;  // rows up to this length need no scoring
};

KVSIEVE_HOST_DEVICE int tiles_of(int length) { return (length + kTileKeys - 1) >> kTileShift; }

// The part of a row that is in this block's share.
struct RowSpan {
  int row;
  int length;
  int row_start;  // where the row's first tile is in the sequence
  int share_tiles;
  int begin_tile;
  int end_tile;

  __device__ bool empty() const { return begin_tile >= end_tile; }
  __device__ bool is_whole_row() const { return begin_tile == 0 && end_tile == tiles_of(length); }
};

KVSIEVE_HOST_DEVICE int sequence_tiles(const LaunchRows& rows, int length) {
  return length > rows.max_unscored_length ? tiles_of(length) + kRowGapTiles : 0;
}

// Yields the block's spans in order. Used by one whole warp, whose lanes hold a window of rows.
class Share {
 public:
  __device__ Share(const IndexerParams& params, const LaunchRows& rows) : params_(params), rows_(rows) {}

  __device__ void start() {
    live_ = params_.live_rows();
    live_.end = lesser(live_.end, rows_.end);

    int total;
    int window_tiles = 0;
    const bool one_window = rows_.end - rows_.begin <= Warp::kThreads;
    if (one_window) {
      length_ = window_length(0);
      total = Warp::sum(sequence_tiles(rows_, length_));
    } else {
      window_tiles = sum_windows();
      total = Warp::sum(window_tiles);
    }
    if (total == 0) return;

    tiles_ = greater(static_cast<int>(ceil_div(static_cast<unsigned>(total), gridDim.x)), kMinShareTiles);
    next_ = static_cast<int>(blockIdx.x) * tiles_;
    end_ = lesser(next_ + tiles_, total);
    if (one_window || next_ >= end_) return;

    const int through = Warp::inclusive_sum(window_tiles);
    window_ = Warp::first(through > next_);
    window_start_ = Warp::from_lane(through - window_tiles, window_);
    length_ = window_length(window_);
  }

  // An empty span ends the share.
  __device__ RowSpan next() {
    RowSpan span{};
    while (next_ < end_) {
      const int tiles = sequence_tiles(rows_, length_);
      const int through = window_start_ + Warp::inclusive_sum(tiles);
      const int lane = Warp::first(tiles > 0 && through - kRowGapTiles > next_);
      if (lane >= 0) {
        span.row = rows_.begin + window_ * Warp::kThreads + lane;
        span.length = Warp::from_lane(length_, lane);
        span.row_start = Warp::from_lane(through - tiles, lane);
        span.share_tiles = tiles_;
        span.begin_tile = greater(next_ - span.row_start, 0);
        span.end_tile = lesser(end_ - span.row_start, tiles_of(span.length));
        next_ = span.row_start + tiles_of(span.length) + kRowGapTiles;
        break;
      }
      window_start_ = Warp::from_lane(through, Warp::kThreads - 1);
      next_ = greater(next_, window_start_);
      length_ = window_length(++window_);
    }
    return span;
  }

 private:
  __device__ int window_length(int window) const {
    return params_.length(rows_.begin + window * Warp::kThreads + Warp::lane(), live_);
  }

  // Lane w gets the tiles of window w.
  __device__ int sum_windows() const {
    constexpr int kBatch = 4;

    // Asks for every window's lengths at once, so that the loop waits for memory only once.
    const int first_row = rows_.begin + Warp::lane() * Warp::kThreads;
    if (first_row < rows_.end) ptx::prefetch_to_l1(params_.seq_lens.address(first_row));

    int own = 0;
#pragma unroll 1
    for (int window = 0; rows_.begin + window * Warp::kThreads < rows_.end; window += kBatch) {
      int lengths[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) lengths[i] = window_length(window + i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int sum = Warp::sum(sequence_tiles(rows_, lengths[i]));
        if (window + i == Warp::lane()) own = sum;
      }
    }
    return own;
  }

  const IndexerParams& params_;
  const LaunchRows& rows_;
  RowRange live_;
  int tiles_ = 0;
  int next_ = 0;  // the rest of the share, in the sequence
  int end_ = 0;
  int window_ = 0;
  int window_start_ = 0;
  int length_ = 0;  // of this lane's row in the window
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

  // The row that this warp visits first; it may be past the last.
  __device__ int first_row(const LaunchRows& rows) const { return rows.begin + (first_part() >> shift_); }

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

  __device__ static int first_part() { return Warp::index() * gridDim.x + blockIdx.x; }

  std::int64_t width_ = 0;
  std::int64_t part_width_ = 0;
  int shift_ = 0;  // a row has 1 << shift_ parts
};

}  // namespace kvsieve::gpu

// Ranges of scores as integers, bins that split one evenly, and the search for a rank among bins.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/crew.cuh"
#include "select/score_bins.cuh"

namespace kvsieve::gpu {

// The score_orders above `floor`, up to and including `top`.
struct alignas(8) Bracket {
  int floor;
  int top;

  // All that can be picked.
  __device__ static Bracket widest() { return {score_order(-INFINITY), score_order(INFINITY)}; }

  // The float that a score beats if its order is above this one. No score has the order of -0.0.
  __device__ static float cutoff(int order) { return score_of_order(order == -1 ? -2 : order); }

  __device__ bool holds(int order) const { return order > floor && order <= top; }
  __device__ bool is_one_value() const { return floor + 1 == top; }

  // By a whole warp: the bracket that holds all its lanes'.
  __device__ Bracket joined() const {
    return {__reduce_min_sync(Warp::kAll, floor), __reduce_max_sync(Warp::kAll, top)};
  }
};

// The bin that holds the score of some rank.
struct alignas(16) RankedBin {
  Bracket bracket;
  int before;  // the scores in better bins
  int size;
};

// The finest bins that span a bracket, best first. The first also takes whatever is above it.
class OrderBins {
 public:
  __device__ OrderBins(Bracket span, int bins) : top_(span.top) {
    shift_ = greater(__clz(bins - 1) - __clz(static_cast<int>(depth(span.floor) - 1)), 0);
  }

  __device__ void count(int* histogram, int order) const {
    atomicAdd(histogram + (depth(lesser(order, top_)) >> shift_), 1);
  }

  // Of a bin that holds something, if all that was counted is in `counted`.
  __device__ Bracket bracket(int bin, Bracket counted) const {
    const unsigned top = top_ - (static_cast<unsigned>(bin) << shift_);
    return {static_cast<int>(top - lesser(top - counted.floor, 1U << shift_)),
            bin == 0 ? counted.top : static_cast<int>(top)};
  }

 private:
  __device__ unsigned depth(int order) const { return static_cast<unsigned>(top_) - static_cast<unsigned>(order); }

  int top_;
  int shift_;
};

// A thread's part of a histogram, and how many scores come before it.
class OwnBins {
 public:
  // By the crew, which syncs before and once more. It leaves zeros.
  __device__ OwnBins(Crew crew, int* histogram, Team::ScanStorage& scan) : first_(4 * crew.thread()) {
    crew.sync();  // the histogram is complete
    int4& own = *reinterpret_cast<int4*>(histogram + first_);
    const int4 sizes = own;
    own = {};
    int sum = 0;
    through_[0] = sum += sizes.x, through_[1] = sum += sizes.y, through_[2] = sum += sizes.z,
    through_[3] = sum += sizes.w;
    const int in_warp = Warp::inclusive_sum(sum);
    if (Warp::lane() == Warp::kThreads - 1) scan.warp_totals[crew.warp()] = in_warp;
    crew.sync();  // the warps' sums are written
    before_ = Warp::sum(Warp::lane() < crew.warp() ? scan.warp_totals[Warp::lane()] : 0) + in_warp - sum;
  }

  // The thread that has the score of this rank, from 1 on, writes its bin. bracket_of() takes a bin's number.
  template <class BracketOf>
  __device__ void find(int rank, RankedBin& found, BracketOf bracket_of) const {
    rank -= before_;
    if (static_cast<unsigned>(rank - 1) >= static_cast<unsigned>(through_[kOwnBins - 1])) return;
    int bin = 0;
    int before = 0;
    int through = through_[0];
#pragma unroll
    for (int i = 1; i < kOwnBins; ++i) {
      if (through_[i - 1] < rank) bin = i, before = through_[i - 1], through = through_[i];
    }
    found = {bracket_of(first_ + bin), before_ + before, through - before};
  }

 private:
  static constexpr int kOwnBins = 4;

  int first_;
  int through_[kOwnBins];
  int before_;
};

}  // namespace kvsieve::gpu

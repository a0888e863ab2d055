// Exact top-k of a list of scores, by one team.
//
// A histogram splits the scores into those that are surely picked, those in the boundary bin and the rest. The boundary
// bin is split again until it has few scores, or all are equal. One prefix sum then puts the picks in list order.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/boundary.cuh"
#include "select/own_scores.cuh"
#include "select/score_bins.cuh"

namespace kvsieve::gpu {

struct Selection {
  int count;        // k, or fewer if the list has fewer scores above -inf
  float threshold;  // no pick scores lower and nothing else scores higher

  // What a later score must beat to be among the k best.
  __device__ float cutoff(int k) const { return count == k ? threshold : -INFINITY; }
};

__device__ __forceinline__ void count_four(SelectStorage& storage, float4 four, bool counts = true) {
  for (const float score : {four.x, four.y, four.z, four.w}) FixedBins::count(storage.histogram, score, counts);
}

// By the team, for scores that were not counted as they entered a list.
__device__ __forceinline__ void count_scores(SelectStorage& storage, const float* scores, int size) {
#pragma unroll 1
  for (int i = 4 * Team::thread(); i < size; i += 4 * Team::kThreads) {
    count_four(storage, *reinterpret_cast<const float4*>(scores + i));
  }
  Warp::rejoin();
}

template <class Mask, int kOwnQuads = 0>
class TeamSelect {
  using Own = OwnScores<Mask, kOwnQuads>;

 public:
  static constexpr int kMaxSize = 4 * Own::kMaxQuads * Team::kThreads;
  static_assert(kMaxSize < 1 << 15, "two counts share one prefix sum");

  // A thread's picks, how many come before them, and the team's number.
  struct Places {
    Mask own;
    int first;
    int total;
  };

  // `scores` is as OwnScores takes it, and the team has counted it into storage.histogram by FixedBins.
  __device__ TeamSelect(SelectStorage& storage, const float* scores, int size)
      : TeamSelect(storage, scores, size, Own::quads_each(size, Team::kThreads)) {}

  // Finds the threshold of the k best scores, and returns it. Unless `is_exact`, it only finds one that a few more may
  // reach. Syncs first.
  __device__ float decide(int k, bool is_exact) {
    Boundary boundary = find_boundary(true, {}, k);
    if (!is_exact && 4 * boundary.size <= k + 32) return fminf(boundary.range.low, boundary.range.high);
#pragma unroll 1
    while (true) {
      if (has_scores_) own_.classify(boundary.range);
      if (boundary.has_few()) break;
      const ScoreRange own_range = own_.undecided_range();
      if (Warp::lane() == 0) storage_.warp_ranges[Warp::index()] = own_range;
      Team::sync();  // every warp's range is written
      const ScoreRange range = storage_.warp_ranges[Warp::lane() % Team::kWarps].widest();
      ties_ = range.low > -INFINITY ? boundary.wanted : 0;
      if (range.low == range.high) return range.low;
      own_.count_undecided(RangeBins(range), storage_.histogram);
      boundary = find_boundary(false, range, boundary.wanted);
    }

    const bool ranks = Warp::uniform_index() == Team::kWarps - 1;
    const Finalists finalists(storage_, boundary);
    own_.for_each_undecided(
        [&](float score) { finalists.add(atomicInc(&storage_.next_finalist, ~0U), score_order(score)); });
    Team::sync();  // the finalists are gathered
    if (ranks) finalists.write_threshold();
    Team::sync();  // the threshold is written
    const Threshold threshold = storage_.threshold;
    if (is_exact) own_.settle(threshold.score);
    ties_ = threshold.ties;
    return threshold.score;
  }

  // After an exact decide(). Syncs once.
  __device__ Places places() const {
    const Team::Scan scan = Team::exclusive_sum(storage_.scans[0], own_.counts());
    if (!has_scores_) return {0, 0, Own::picks_among(scan.total, ties_)};
    return {own_.picks(scan.before, ties_), Own::picks_among(scan.before, ties_), Own::picks_among(scan.total, ties_)};
  }

  // Or this, which writes the picks' indices, ascending, and returns their number. Equal scores go to the lower index.
  // Syncs afterwards.
  __device__ int write_picks(std::uint16_t* picks) const {
    const Places placed = places();
    if (has_scores_) own_.write_indices(placed.own, picks + placed.first, 8 * placed.total <= size_);
    Team::sync();  // the picks are written
    return placed.total;
  }

 private:
  __device__ TeamSelect(SelectStorage& storage, const float* scores, int size, int quads_each)
      : storage_(storage),
        own_(scores, size, Team::thread() * quads_each, quads_each),
        size_(size),
        has_scores_(kOwnQuads > 0 || Warp::uniform_index() * 4 * Warp::kThreads * quads_each < size) {}

  // Finds the bin that holds the last wanted score, and clears the histogram.
  __device__ Boundary find_boundary(bool is_first_round, ScoreRange undecided, int wanted) const {
    Team::sync();  // the histogram is complete
    const int4 sizes = storage_.take_own_bins();
    const BoundarySearch search{sizes, Warp::sum(sum_of(sizes))};
    search.share_sum(storage_);
    Team::sync();  // the warps' sums are written
    search.find(storage_, is_first_round, undecided, wanted, {});
    Team::sync();  // the boundary is written
    return storage_.boundary;
  }

  SelectStorage& storage_;
  Own own_;
  int size_;
  bool has_scores_;  // this warp. The others skip what they can, since they would take issue slots.
  int ties_ = 0;
};

}  // namespace kvsieve::gpu

// The two searches of a selection: for the bin that holds the k-th best score, and for that score among the bin's.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/score_bins.cuh"
#include "select/sizes.h"

namespace kvsieve::gpu {

// The scores that are still undecided: all above them are picks, and none below.
struct alignas(16) Boundary {
  ScoreRange range;
  int size;
  int wanted;  // the picks among them

  // They are the finalists then.
  __device__ bool has_few() const { return size <= kMaxFinalists; }
};

// The picks are the scores above `score`, and up to `ties` that equal it, from the first on.
struct alignas(8) Threshold {
  float score;
  int ties;
};

inline constexpr int kWarpBins = 4 * Warp::kThreads;

struct alignas(16) SelectStorage {
  int histogram[kNumBins + 1];               // zero between selections, but for a spare bin at the end
  alignas(16) int finalist_bins[kWarpBins];  // so are these
  int finalists[kMaxFinalists];              // the score_order of each
  Boundary boundary;
  Threshold threshold;
  ScoreRange warp_ranges[Team::kWarps];
  Team::ScanStorage scans[3];
  unsigned next_finalist;

  // By the team, before the first selection.
  __device__ void init() {
    take_own_bins();
    if (Team::thread() < kWarpBins) finalist_bins[Team::thread()] = 0;
  }

  // Bins 4 * Team::thread() and on. It leaves zeros.
  __device__ int4 take_own_bins() {
    static_assert(kNumBins == 4 * Team::kThreads);
    int4& own = reinterpret_cast<int4*>(histogram)[Team::thread() ^ kHalfBins / 4];
    const int4 sizes = own;
    own = {};
    return sizes;
  }
};

__device__ __forceinline__ int sum_of(int4 sizes) { return sizes.x + sizes.y + sizes.z + sizes.w; }

// Where the last wanted score is among a warp's bins, of which each lane has four.
struct BinSearch {
  bool is_here;  // in this lane's. The rest holds only then.
  int bin;       // among the warp's
  int size;
  int wanted;  // of its scores

  // By a whole warp.
  __device__ BinSearch(int4 sizes, int all_wanted) {
    const int through = Warp::inclusive_sum(sum_of(sizes));
    const int left = all_wanted - through + sum_of(sizes);
    is_here = left > 0 && all_wanted <= through;
    const bool in_second_pair = left > sizes.x + sizes.y;
    const int2 pair = in_second_pair ? int2{sizes.z, sizes.w} : int2{sizes.x, sizes.y};
    const int left_in_pair = in_second_pair ? left - sizes.x - sizes.y : left;
    const bool in_second = left_in_pair > pair.x;
    bin = 4 * Warp::lane() + 2 * in_second_pair + in_second;
    size = in_second ? pair.y : pair.x;
    wanted = in_second ? left_in_pair - pair.x : left_in_pair;
  }
};

// Finds the bin of a team's histogram that holds the last wanted score. Each thread has four bins, and the team syncs
// after either step.
struct BoundarySearch {
  int4 sizes;
  int warp_sum;

  __device__ void share_sum(SelectStorage& storage) const {
    if (Warp::lane() == 0) storage.scans[0].warp_totals[Warp::index()] = warp_sum;
  }

  // Writes storage.boundary. The first round of a selection has FixedBins, and a later one the RangeBins of what the
  // last left undecided. The bin's first finalist gets the place that `places` has for it.
  __device__ void find(SelectStorage& storage, bool is_first_round, ScoreRange undecided, int wanted,
                       int4 places) const {
    const int warp = Warp::uniform_index();
    if (warp_sum == 0 && warp < Team::kWarps - 1) return;
    wanted -= Warp::sum(Warp::lane() < warp ? storage.scans[0].warp_totals[Warp::lane()] : 0);
    if (wanted > warp_sum && warp == Team::kWarps - 1 && Warp::lane() == 0) {
      storage.boundary = {{-FLT_MAX, -INFINITY}, 0, 0};  // there are too few, so all above -inf are picks
    }
    if (wanted <= 0 || wanted > warp_sum) return;
    const BinSearch found(sizes, wanted);
    const int bin = warp * kWarpBins + found.bin;
    ScoreRange range = range_of_bin(FixedBins{}, bin);
    if (__builtin_expect(!is_first_round, 0)) {
      range = range_of_bin(RangeBins(undecided), bin);
      range = {fmaxf(range.low, undecided.low), fminf(range.high, undecided.high)};
    }
    if (!found.is_here) return;
    storage.boundary = {range, found.size, found.wanted};
    storage.next_finalist = bin & 2 ? (bin & 1 ? places.w : places.z) : (bin & 1 ? places.y : places.x);
  }
};

// Collects a boundary's few scores, and finds the threshold among them.
class Finalists {
 public:
  __device__ Finalists(SelectStorage& storage, Boundary boundary)
      : storage_(storage), boundary_(boundary), top_(score_order(boundary.range.high)) {
    shift_ = greater(__clz(kWarpBins - 1) - __clz(static_cast<int>(depth(score_order(boundary.range.low)))), 0);
  }

  // By any thread.
  __device__ void add(int place, int order) const {
    storage_.finalists[place] = order;
    atomicAdd(storage_.finalist_bins + (depth(order) >> shift_), 1);
  }

  // By a warp, once all are added. Most often the threshold falls between two of the finer bins.
  __device__ void write_threshold() const {
    int4& own_bins = reinterpret_cast<int4*>(storage_.finalist_bins)[Warp::lane()];
    const BinSearch found(own_bins, boundary_.wanted);
    own_bins = {};
    const unsigned deepest = depth(score_order(boundary_.range.low));
    const unsigned first = static_cast<unsigned>(found.bin) << shift_;
    const auto low = static_cast<int>(top_ - lesser(first + ((1U << shift_) - 1), deepest));
    const int lane = Warp::first(found.is_here && found.wanted < found.size);
    if (lane < 0) {
      if (found.is_here) write(low, found.wanted);
      if (boundary_.size == 0 && Warp::lane() == 0) storage_.threshold = {-INFINITY, 0};
      return;
    }
    const int above = boundary_.wanted - Warp::from_lane(found.wanted, lane);
    search(Warp::from_lane(low, lane), Warp::from_lane(static_cast<int>(top_ - first), lane),
           above + Warp::from_lane(found.size, lane), above);
  }

 private:
  __device__ unsigned depth(int order) const { return static_cast<unsigned>(top_) - static_cast<unsigned>(order); }

  // -inf is never picked.
  __device__ void write(int order, int ties) const {
    storage_.threshold = {score_of_order(order), order == score_order(-INFINITY) ? 0 : ties};
  }

  // Halves low .. high, and draws its ends in to the nearest finalists. So many reach the one, and are above the other.
  __device__ void search(int low, int high, int reaching, int above) const {
#pragma unroll 1
    while (low != high && reaching != boundary_.wanted) {
      const auto pivot = static_cast<int>(high - (static_cast<unsigned>(high) - low) / 2);
      int count = 0;
      int least_reaching = INT32_MAX;
      int most_below = INT32_MIN;
#pragma unroll 2
      for (int i = Warp::lane(); i < boundary_.size; i += Warp::kThreads) {
        const int order = storage_.finalists[i];
        count += order >= pivot;
        least_reaching = lesser(least_reaching, order >= pivot ? order : INT32_MAX);
        most_below = greater(most_below, order >= pivot ? INT32_MIN : order);
      }
      count = Warp::sum(count);
      least_reaching = __reduce_min_sync(Warp::kAll, least_reaching);
      most_below = __reduce_max_sync(Warp::kAll, most_below);
      if (count >= boundary_.wanted) {
        low = least_reaching, reaching = count;
      } else {
        high = most_below, above = count;
      }
    }
    if (Warp::lane() == 0) write(low, boundary_.wanted - above);
  }

  SelectStorage& storage_;
  Boundary boundary_;
  int top_;
  int shift_;
};

}  // namespace kvsieve::gpu

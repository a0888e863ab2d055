// Exact top-k of a list of scores, by one team.
#pragma once

#include <cmath>
#include <cstdint>
#include <type_traits>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/score_bins.cuh"

namespace kvsieve::gpu {

struct Selection {
  int count;        // k, or fewer if the list has fewer scores above -inf
  float threshold;  // no pick scores lower and nothing else scores higher; -inf if everything above -inf is picked

  // What a later score must beat to be among the k best.
  __device__ float cutoff(int k) const { return count == k ? threshold : -INFINITY; }
};

// A thread's two bins of a histogram.
struct BinPair {
  int2 sizes;
  int wanted;             // picks that the bins before them leave
  int2 in_earlier_parts;  // of `sizes`, if the list is one part of a row
};

struct SelectStorage {
  static constexpr int kMaxFinalists = 192;

  // A bin, how many scores it holds, and how many of them are picks.
  struct Boundary {
    int bin;
    int size;
    int wanted;
  };

  alignas(16) int histogram[kNumBins];  // zero between selections
  alignas(16) float finalists[kMaxFinalists + 4];
  int2 warp_ranges[Team::kWarps];
  Team::ScanStorage scan;
  Boundary boundary;
  int first_finalist;  // with peers
  int next_finalist;
  float threshold;
  int wanted_ties;

  // Before the first selection.
  __device__ void init() { own_bins() = {0, 0}; }

  __device__ int2& own_bins() {
    static_assert(kNumBins == 2 * Team::kThreads);
    return reinterpret_cast<int2*>(histogram)[Team::thread()];
  }
};

// Each thread owns a run of neighbouring scores, with one bit for each in a Mask. A histogram splits the scores into
// those that are surely picked, those in the boundary bin and the rest. The boundary bin is split again until it is
// small enough to rank directly, or all its scores are equal. One prefix sum then puts the picks in list order.
//
// kOwnQuads fixes the quads, of four scores each, that each thread has, for a size that gives every thread as many.
// With Peers, which is ClusterPeers, the list is one part of more than k scores, and the picks are this part's.
template <class Mask, int kOwnQuads = 0, class Peers = void>
class TeamSelect {
  static constexpr bool kHasPeers = !std::is_void_v<Peers>;

 public:
  static constexpr int kMaxSize = (8 * sizeof(Mask) - 4) * Team::kThreads;

  // A thread's picks, how many come before them, and the team's number.
  struct Places {
    Mask own;
    int first;
    int total;
  };

  // `scores` is aligned to 16 bytes, holds no NaN and is padded with -inf to a multiple of four. Its size is at most
  // kMaxSize, and 0 only with peers.
  __device__ TeamSelect(SelectStorage& storage, const float* scores, int size, Peers* peers = nullptr)
      : storage_(storage), scores_(scores), size_(size), peers_(peers) {
    // An odd number of 16-byte quads for each thread keeps their loads in different banks.
    const int quads_each = static_cast<int>(ceil_div<unsigned>(num_quads(), Team::kThreads)) | 1;
    first_quad_ = Team::thread() * (kOwnQuads > 0 ? kOwnQuads : quads_each);
    own_quads_ = kOwnQuads > 0 ? kOwnQuads : lesser(num_quads() - first_quad_, quads_each);
  }

  // Writes the indices of the k best scores to `picks`, ascending, and syncs. Equal scores go to the lower index.
  // Unless `is_exact`, it only finds a threshold that a few more may reach.
  __device__ Selection pick(int k, std::uint16_t* picks, bool is_exact) {
    const float threshold = decide(k, reinterpret_cast<const float2*>(scores_)[Warp::lane() * size_ >> 6], is_exact);
    return {is_exact ? write_picks(picks) : 0, threshold};
  }

  // The first part of that, which returns the threshold. It reads no other thread's scores. All warps pass one sample.
  __device__ float decide(int k, float2 sample, bool is_exact) {
    wanted_ = kHasPeers ? k : lesser(k, size_);
    int undecided = refine(LinearBins(sample));
    float threshold;
    while (true) {
      const bool are_few = undecided <= SelectStorage::kMaxFinalists;
      if (are_few && is_exact) {
        threshold = rank_finalists(undecided);
        break;
      }
      const int2 range = undecided_range();
      if (range.x == range.y || are_few) {
        threshold = score_of_order(range.x);
        break;
      }
      undecided = refine(OrderBins(range.x, range.y));
    }
    if (threshold == -INFINITY) wanted_ = 0;
    return threshold;
  }

  // After an exact decide(), the undecided scores are all equal, so the first `wanted_` of them are picks.
  __device__ Places places() const {
    static_assert(kMaxSize < 1 << 15, "two counts share one prefix sum");
    const Team::Scan scan = Team::exclusive_sum(storage_.scan, count_bits(picked_) | count_bits(undecided_) << 16);
    int wanted = wanted_;
    if constexpr (kHasPeers) wanted = peers_->share_ties(scan.total & 0xffff, scan.total >> 16, wanted);
    const int ties_before = scan.before >> 16;
    Mask ties = ties_before < wanted ? undecided_ : 0;
    while (ties != 0 && ties_before + count_bits(ties) > wanted) ties ^= Mask{1} << top_bit(ties);
    return {picked_ | ties, (scan.before & 0xffff) + lesser(ties_before, wanted), (scan.total & 0xffff) + wanted};
  }

  // The second part of pick(), which returns the number of picks. They may overwrite the scores.
  __device__ int write_picks(std::uint16_t* picks) const {
    const Places placed = places();
    std::uint16_t* next = picks + placed.first;
    int index = 4 * first_quad_;
    // A cluster's threads have few picks each. Either loop alone costs 0.2 to 0.4 us, in decode or on long rows.
    if constexpr (kHasPeers) {
      next += count_bits(placed.own);
      for_each_bit(placed.own, [&](int bit) { *--next = static_cast<std::uint16_t>(index + bit); });
    } else {
#pragma unroll 1
      for (Mask own = placed.own; own != 0; own >>= 4, index += 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (own >> i & 1U) *next++ = static_cast<std::uint16_t>(index + i);
        }
      }
    }
    Team::sync();  // the picks are written
    return placed.total;
  }

 private:
  __device__ static int count_bits(Mask mask) { return sizeof(Mask) == 8 ? __popcll(mask) : __popc(mask); }
  __device__ static int top_bit(Mask mask) { return sizeof(Mask) == 8 ? 63 - __clzll(mask) : 31 - __clz(mask); }

  __device__ int num_quads() const { return (size_ + 3) >> 2; }

  // Calls visit(bit, score) for this thread's scores, from the last to the first.
  template <class Visit>
  __device__ void for_each_score(Visit visit) const {
    constexpr int kUnroll = greater(kOwnQuads, 1);
#pragma unroll kUnroll
    for (int i = own_quads_ - 1; i >= 0; --i) {
      const float4 four = reinterpret_cast<const float4*>(scores_)[first_quad_ + i];
      visit(4 * i + 3, four.w);
      visit(4 * i + 2, four.z);
      visit(4 * i + 1, four.y);
      visit(4 * i, four.x);
    }
  }

  __device__ static Mask append_sign(Mask mask, int value) {
    const auto low = static_cast<unsigned>(mask);
    const std::uint64_t high = __funnelshift_l(low, static_cast<unsigned>(std::uint64_t{mask} >> 32), 1);
    return static_cast<Mask>(high << 32 | __funnelshift_l(value, low, 1));
  }

  // Calls visit(bit) for each set bit, from the top.
  template <class Visit>
  __device__ static void for_each_bit(Mask mask, Visit visit) {
    while (mask != 0) {
      const int bit = top_bit(mask);
      mask ^= Mask{1} << bit;
      visit(bit);
    }
  }

  // `bins` holds the undecided scores and no others. Leaves only the boundary bin undecided and returns its size.
  template <class Bins>
  __device__ int refine(const Bins& bins) {
    for_each_score([&](int, float score) { bins.count(storage_.histogram, score); });
    const SelectStorage::Boundary boundary = find_boundary();
    wanted_ = boundary.wanted;

    Mask through_boundary = 0;
    picked_ = 0;
    for_each_score([&](int, float score) {
      picked_ = append_sign(picked_, bins.before(score, boundary.bin));
      through_boundary = append_sign(through_boundary, bins.before(score, boundary.bin + 1));
    });
    undecided_ = through_boundary ^ picked_;
    return boundary.size;
  }

  // Finds the bin that holds the last wanted score, and clears the histogram.
  __device__ SelectStorage::Boundary find_boundary() {
    Team::sync();  // the histogram is complete
    const int2 sizes = storage_.own_bins();
    storage_.own_bins() = {0, 0};
    BinPair bins{sizes};
    if constexpr (kHasPeers)
      bins = peers_->sum_bins(sizes, wanted_);
    else
      bins.wanted = wanted_ - Team::exclusive_sum(storage_.scan, sizes.x + sizes.y).before;
    if (bins.wanted > 0 && bins.wanted <= bins.sizes.x + bins.sizes.y) {
      const bool second = bins.wanted > bins.sizes.x;
      storage_.boundary = {2 * Team::thread() + second, second ? bins.sizes.y : bins.sizes.x,
                           second ? bins.wanted - bins.sizes.x : bins.wanted};
      storage_.next_finalist = second ? bins.in_earlier_parts.y : bins.in_earlier_parts.x;
      if (kHasPeers) storage_.first_finalist = storage_.next_finalist;
    }
    Team::sync();  // the boundary is written
    return storage_.boundary;
  }

  // The lowest and highest score_order among the team's undecided scores.
  __device__ int2 undecided_range() {
    float low = INFINITY;
    float high = -INFINITY;
    for_each_score([&](int bit, float score) {
      if (undecided_ >> bit & 1U) {
        low = fminf(low, score);
        high = fmaxf(high, score);
      }
    });
    const auto widest = [](int2 range) {
      return int2{__reduce_min_sync(Warp::kAll, range.x), __reduce_max_sync(Warp::kAll, range.y)};
    };
    const int2 warp_range = widest({score_order(low), score_order(high)});
    if (Warp::lane() == 0) storage_.warp_ranges[Warp::index()] = warp_range;
    Team::sync();  // every warp's range is written
    const int2 range = widest(storage_.warp_ranges[Warp::lane() % Team::kWarps]);
    if constexpr (kHasPeers) return widest(peers_->trade_ranges(range));
    return range;
  }

  // Ranks the few undecided scores against each other. Returns the threshold and leaves only its ties undecided.
  __device__ float rank_finalists(int count) {
    const float* own_scores = scores_ + 4 * first_quad_;
    for_each_bit(undecided_,
                 [&](int bit) { storage_.finalists[atomicAdd(&storage_.next_finalist, 1)] = own_scores[bit]; });
    if (Team::thread() < 4) storage_.finalists[count + Team::thread()] = NAN;  // compares false
    Team::sync();                                                              // the finalists are gathered
    if constexpr (kHasPeers)
      peers_->share_finalists(storage_.finalists, storage_.first_finalist, storage_.next_finalist, count);

    if (Team::thread() < count) {
      const float score = storage_.finalists[Team::thread()];
      float better = 0.0F;  // counting in floats takes fewer instructions
      float as_good = 0.0F;
#pragma unroll 2
      for (int i = 0; i < count; i += 4) {
        const float4 rivals = *reinterpret_cast<const float4*>(storage_.finalists + i);
        for (const float rival : {rivals.x, rivals.y, rivals.z, rivals.w}) {
          better += rival > score ? 1.0F : 0.0F;
          as_good += rival >= score ? 1.0F : 0.0F;
        }
      }
      const auto wanted = static_cast<float>(wanted_);
      if (better < wanted && wanted <= as_good) {  // equal finalists write the same values, once -0.0 is 0.0
        storage_.threshold = __fadd_rn(score, 0.0F);
        storage_.wanted_ties = static_cast<int>(wanted - better);
      }
    }
    Team::sync();  // the threshold is written

    const float threshold = storage_.threshold;
    wanted_ = storage_.wanted_ties;
    for_each_bit(undecided_, [&](int bit) {
      if (own_scores[bit] > threshold) picked_ |= Mask{1} << bit;
      if (own_scores[bit] != threshold) undecided_ ^= Mask{1} << bit;
    });
    return threshold;
  }

  SelectStorage& storage_;
  const float* scores_;
  int size_;
  Peers* peers_;
  int first_quad_;
  int own_quads_;
  Mask picked_ = 0;
  Mask undecided_ = 0;
  int wanted_ = 0;  // picks still to come from the undecided scores, over the whole team
};

}  // namespace kvsieve::gpu

// A thread's run of neighbouring scores in a list, and what a selection has decided of each.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/boundary.cuh"

namespace kvsieve::gpu {

// A Mask has a bit for each score. kQuads fixes the quads, of four scores each, for a list that gives every thread as
// many. An odd number of them keeps the threads' loads in different banks.
template <class Mask, int kQuads = 0>
class OwnScores {
 public:
  static constexpr int kMaxQuads = 2 * sizeof(Mask) - 1;

  // The list is aligned to 16 bytes, holds no NaN and is padded with -inf to a multiple of four. The run may reach out
  // of it at either end.
  __device__ OwnScores(const float* list, int size, int first_quad, int quads_each)
      : first_(4 * greater(first_quad, 0)),
        scores_(list + first_),
        quads_(kQuads > 0 ? kQuads : lesser((size + 3) >> 2, first_quad + quads_each) - greater(first_quad, 0)) {}

  __device__ static int quads_each(int size, int threads) {
    return kQuads > 0 ? kQuads : static_cast<int>(ceil_div<unsigned>(size, 4 * threads)) | 1;
  }

  __device__ void classify(ScoreRange undecided) {
    // A difference's sign needs no predicate. A zero or NaN that comes of it is positive, with the ends' zeros so.
    const float low = undecided.low == 0.0F ? -0.0F : undecided.low;
    const float high = undecided.high == 0.0F ? 0.0F : undecided.high;
    Mask kept = ~Mask{0};
    picked_ = 0;
    constexpr int kUnroll = greater(kQuads, 1);
#pragma unroll kUnroll
    for (int i = quads_ - 1; i >= 0; --i) {
      const float4 four = reinterpret_cast<const float4*>(scores_)[i];
      for (const float score : {four.w, four.z, four.y, four.x}) {
        picked_ = append_sign(picked_, __fsub_rn(high, score));
        kept = append_sign(kept, __fsub_rn(score, low));
      }
    }
    undecided_ = ~(kept | picked_);
  }

  // Calls visit(score).
  template <class Visit>
  __device__ void for_each_undecided(Visit visit) const {
    for_each_bit(undecided_, [&](int bit) { visit(scores_[bit]); });
    Warp::rejoin();
  }

  __device__ void count_undecided(RangeBins bins, int* histogram) const {
    for_many_undecided([&](float score) { bins.count(histogram, score); });
    Warp::rejoin();
  }

  // By whole warps, of all their undecided scores.
  __device__ ScoreRange undecided_range() const {
    ScoreRange range = ScoreRange::empty();
    for_many_undecided([&](float score) { range = {fminf(range.low, score), fmaxf(range.high, score)}; });
    return range.widest();
  }

  // Leaves only the threshold's ties undecided.
  __device__ void settle(float threshold) {
    for_each_bit(undecided_, [&](int bit) {
      if (scores_[bit] > threshold) picked_ |= Mask{1} << bit;
      if (scores_[bit] != threshold) undecided_ ^= Mask{1} << bit;
    });
  }

  // The picked scores in the lower half and the undecided ones in the upper, so that they share one prefix sum.
  __device__ int counts() const { return count_bits(picked_) | count_bits(undecided_) << 16; }
  __device__ static int picks_among(int counts, int ties) { return (counts & 0xffff) + lesser(counts >> 16, ties); }

  // Once only ties are undecided, of which the list's first so many are picks.
  __device__ Mask picks(int counts_before, int ties) const {
    const int room = ties - (counts_before >> 16);
    Mask own = room > 0 ? undecided_ : 0;
    while (own != 0 && count_bits(own) > room) own ^= Mask{1} << top_bit(own);
    return picked_ | own;
  }

  // Calls visit(i, index in the list) for the i-th of these picks.
  template <class Visit>
  __device__ void for_each_pick(Mask own, Visit visit) const {
    int i = count_bits(own);
    for_each_bit(own, [&](int bit) { visit(--i, first_ + bit); });
  }

  // Writes the indices in the list of these picks, ascending.
  __device__ void write_indices(Mask own, std::uint16_t* next, bool are_sparse) const {
    if (are_sparse) return for_each_pick(own, [&](int i, int index) { next[i] = static_cast<std::uint16_t>(index); });
#pragma unroll 1
    for (int index = first_; own != 0; own >>= 4, index += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (own >> i & 1U) *next++ = static_cast<std::uint16_t>(index + i);
      }
    }
  }

 private:
  __device__ static int count_bits(Mask mask) { return sizeof(Mask) == 8 ? __popcll(mask) : __popc(mask); }
  __device__ static int top_bit(Mask mask) { return sizeof(Mask) == 8 ? 63 - __clzll(mask) : 31 - __clz(mask); }

  __device__ static Mask append_sign(Mask mask, float value) {
    const auto low = static_cast<unsigned>(mask);
    const std::uint64_t high = __funnelshift_l(low, static_cast<unsigned>(std::uint64_t{mask} >> 32), 1);
    return static_cast<Mask>(high << 32 | __funnelshift_l(__float_as_uint(value), low, 1));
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

  template <class Visit>
  __device__ void for_many_undecided(Visit visit) const {
    const auto* next = reinterpret_cast<const float4*>(scores_);
#pragma unroll 1
    for (Mask mask = undecided_; mask != 0; mask >>= 4) {
      const float4 four = *next++;
      if (mask & 1U) visit(four.x);
      if (mask & 2U) visit(four.y);
      if (mask & 4U) visit(four.z);
      if (mask & 8U) visit(four.w);
    }
  }

  int first_;
  const float* scores_;
  int quads_;
  Mask picked_ = 0;
  Mask undecided_ = 0;
};

}  // namespace kvsieve::gpu

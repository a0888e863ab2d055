// Finds the scores in global memory that beat a cutoff, in order, at two instructions a score.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/score_types.cuh"

namespace kvsieve::gpu {

// Eight neighbouring lanes read a run of scores together. Each ends with a mask for its own eighth of the run.
template <class Score>
class ScoreFilter {
 public:
  static constexpr int kLanes = 8;
  static constexpr int kOwnScores = 32;
  static constexpr int kRunScores = kLanes * kOwnScores;
  static constexpr int kTeamRuns = Team::kThreads / kLanes;
  static constexpr int kTeamScores = kTeamRuns * kRunScores;

  __device__ static int run() { return static_cast<int>(threadIdx.x / kLanes); }
  __device__ static int lane() { return static_cast<int>(threadIdx.x % kLanes); }

  // Starts to read an aligned run. Only its first `size` scores count: a multiple of four, or less than none.
  __device__ void load(const Score* run_scores, int size) {
    const auto* own = reinterpret_cast<const FourScores<Score>*>(run_scores) + lane();
    asm("" : "+l"(own));  // or the compiler keeps eight addresses
    __builtin_assume(__isGlobal(own));
    const int left = size - 4 * lane();
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if (i * kOwnScores < left) fours_[i] = own[i * kLanes];
    }
    size_ = size;
  }

  // By whole warps. NaN beats no cutoff.
  __device__ std::uint32_t passing(float cutoff) const {
    // A difference's sign needs no predicate. A zero or NaN that comes of it is positive, unless the cutoff is -0.0.
    cutoff = __fadd_rn(cutoff, 0.0F);
    std::uint32_t nibbles = 0;
#pragma unroll
    for (int i = kLanes - 1; i >= 0; --i) {
      const float4 four = fours_[i].widened();
      for (const float score : {four.w, four.z, four.y, four.x}) {
        nibbles = __funnelshift_l(__float_as_uint(__fsub_rn(cutoff, score)), nibbles, 1);
      }
    }
    return transpose(nibbles) & __funnelshift_lc(~0U, 0U, greater(size_ - kOwnScores * lane(), 0));
  }

  // By whole warps. Writes first_index + b for each set bit b, ascending.
  __device__ static void write_indices(std::uint32_t mask, int first_index, int* target) {
    constexpr int kMaxSparseBits = 10;
    if (__any_sync(Warp::kAll, __popc(mask) > kMaxSparseBits)) {
      // Each lane starts at another bit, so that full masks write to different banks.
#pragma unroll 4
      for (int i = 0; i < kOwnScores; ++i) {
        const int bit = i ^ Warp::lane();
        const std::uint32_t through = mask << (31 - bit);
        if (static_cast<int>(through) < 0) target[__popc(through) - 1] = first_index + bit;
      }
      return;
    }
    for (int* next = target + __popc(mask); mask != 0;) {
      const int bit = 31 - __clz(static_cast<int>(mask));
      mask ^= 1U << bit;
      *--next = first_index + bit;
    }
  }

 private:
  // Nibble i of lane j becomes nibble j of lane i.
  __device__ static std::uint32_t transpose(std::uint32_t word) {
    word = __byte_perm(word, __shfl_xor_sync(Warp::kAll, word, 4), (lane() & 4) != 0 ? 0x3276 : 0x5410);
    word = __byte_perm(word, __shfl_xor_sync(Warp::kAll, word, 2), (lane() & 2) != 0 ? 0x3715 : 0x6240);
    const std::uint32_t other = __shfl_xor_sync(Warp::kAll, word, 1);
    const bool odd = (lane() & 1) != 0;
    const std::uint32_t kept = odd ? 0xf0f0f0f0U : 0x0f0f0f0fU;
    return (word & kept) | (__funnelshift_l(other, other, odd ? 28 : 4) & ~kept);
  }

  FourScores<Score> fours_[kLanes] = {};
  int size_ = 0;
};

}  // namespace kvsieve::gpu

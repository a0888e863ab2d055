// Finds the scores in global memory that reach a bound, in order, at two instructions a score.
#pragma once

#include <cstdint>

#include "common/portability.h"
#include "common/team.cuh"

namespace kvsieve::gpu {

// Eight neighbouring lanes read a run of scores together. Each ends with a mask for its own eighth of the run.
class ScoreFilter {
 public:
  static constexpr int kLanes = 8;
  static constexpr int kOwnScores = 32;
  static constexpr int kRunScores = kLanes * kOwnScores;
  static constexpr int kTeamRuns = Team::kThreads / kLanes;
  static constexpr int kTeamScores = kTeamRuns * kRunScores;

  __device__ static int run() { return Team::thread() / kLanes; }
  __device__ static int lane() { return Team::thread() % kLanes; }

  // Starts to read a run. Only its first `size` scores count, which may be none; they are read in aligned fours.
  __device__ void load(const float* run_scores, int size) {
    size_ = size;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const int index = i * kOwnScores + 4 * lane();
      if (index < size) scores_[i] = *reinterpret_cast<const float4*>(run_scores + index);
    }
  }

  // By whole warps. NaN reaches no bound.
  __device__ std::uint32_t passing(float bound) const {
    std::uint32_t nibbles = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      mark(nibbles, 1U << 4 * i, scores_[i].x, bound);
      mark(nibbles, 2U << 4 * i, scores_[i].y, bound);
      mark(nibbles, 4U << 4 * i, scores_[i].z, bound);
      mark(nibbles, 8U << 4 * i, scores_[i].w, bound);
    }
    return transpose(nibbles) & __funnelshift_lc(~0U, 0U, greater(size_ - kOwnScores * lane(), 0));
  }

  // By whole warps. Writes first_index + b for each set bit b, ascending.
  __device__ static void write_indices(std::uint32_t mask, int first_index, int* target) {
    constexpr int kMaxSparseBits = 10;
    if (__any_sync(Warp::kAll, __popc(mask) > kMaxSparseBits)) {
      // Each lane starts at another bit, so that full masks write to different banks.
#pragma unroll 8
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
  // The compiler would select and then join, which is one instruction more.
  __device__ static void mark(std::uint32_t& mask, std::uint32_t bit, float score, float bound) {
    asm("{ .reg .pred p; setp.ge.f32 p, %2, %3; @p add.u32 %0, %0, %1; }"
        : "+r"(mask)
        : "r"(bit), "f"(score), "f"(bound));
  }

  // Nibble i of lane j becomes nibble j of lane i.
  __device__ static std::uint32_t transpose(std::uint32_t word) {
    word = __byte_perm(word, __shfl_xor_sync(Warp::kAll, word, 4), (lane() & 4) != 0 ? 0x3276 : 0x5410);
    word = __byte_perm(word, __shfl_xor_sync(Warp::kAll, word, 2), (lane() & 2) != 0 ? 0x3715 : 0x6240);
    const std::uint32_t other = __shfl_xor_sync(Warp::kAll, word, 1);
    const bool odd = (lane() & 1) != 0;
    const std::uint32_t kept = odd ? 0xf0f0f0f0U : 0x0f0f0f0fU;
    return (word & kept) | (__funnelshift_l(other, other, odd ? 28 : 4) & ~kept);
  }

  float4 scores_[kLanes] = {};
  int size_ = 0;
};

}  // namespace kvsieve::gpu

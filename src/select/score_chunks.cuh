// Brings a row's scores from global memory to a warp, a chunk at a time, so that each lane gets 32 neighbours.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/selection.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

inline constexpr int kChunkScores = 32 * Warp::kThreads;

// A row's scores are those from `begin` to `end`, counted from the multiple of 16 bytes at or before the first.
template <class Score>
struct AlignedRow {
  const Score* base;
  int begin;
  int end;

  __device__ AlignedRow(const Score* scores, int size) {
    begin = static_cast<int>(reinterpret_cast<std::uintptr_t>(scores) % 16 / sizeof(Score));
    base = scores - begin;
    end = begin + size;
  }

  // By a thread. To do so while the row before it ends keeps the memory busy.
  __device__ void prefetch_start() const {
    constexpr int kMaxBytes = 64 * 1024;
    const int bytes = lesser<unsigned>(size() * sizeof(Score), kMaxBytes) / 16 * 16;
    if (bytes > 0) ptx::prefetch_to_l2(base, bytes);
  }

  __device__ int size() const { return end - begin; }
  __device__ int chunks() const { return static_cast<int>(ceil_div<unsigned>(end, kChunkScores)); }
};

// A warp's room for one chunk in shared memory. Methods are called by the whole warp unless they say otherwise.
template <class Score>
class ChunkStage {
 public:
  static constexpr int kBytes = kChunkScores * sizeof(Score);

  // Bit i is for the lane's score i. NaN beats nothing.
  struct Beats {
    std::uint32_t first;
    std::uint32_t second;
  };

  // `memory` is aligned to 16 bytes, and `offset` is a multiple of kBytes.
  __device__ ChunkStage(char* memory, int offset)
      : memory_(memory),
        target_(Warp::held(swizzled(offset + 16 * Warp::lane()))),
        own_(Warp::held(swizzled(offset + kOwnBytes * Warp::lane()))) {}

  // The lane's part of a chunk's copy starts so many scores into it.
  __device__ static int lane_offset() { return Warp::lane() * kUnitScores; }

  // Starts to copy a chunk, from whose start on the row has `left` scores, at least one.
  __device__ void start(const Score* lane_source, int left) const {
    if (left >= kChunkScores) {
#pragma unroll
      for (int i = 0; i < kOwnUnits; ++i) ptx::copy_async<16>(target(i), lane_source + i * kStepScores);
    } else {
      Unit padding;
      for (Score& score : padding.scores) score = static_cast<Score>(-INFINITY);
      const int own_left = left - lane_offset();
#pragma unroll
      for (int i = 0; i < kOwnUnits; ++i) {
        if (own_left >= i * kStepScores + kUnitScores) ptx::copy_async<16>(target(i), lane_source + i * kStepScores);
        if (own_left <= i * kStepScores) *reinterpret_cast<Unit*>(target(i)) = padding;
      }
      const int step = left / kStepScores;
      // A copy of the last 16 bytes would reach past the row.
      const int rest = own_left - step * kStepScores;
#pragma unroll
      for (int i = 0; i < kUnitScores - 1; ++i) {
        if (i < rest && rest < kUnitScores)
          reinterpret_cast<Score*>(target(step))[i] = lane_source[step * kStepScores + i];
      }
    }
    ptx::commit_copies();
  }

  // Waits for the copy. What is before `begin`, or from `left` on, becomes -inf.
  __device__ void wait(int begin, int left) const {
    ptx::wait_copies<0>();
    __syncwarp();
    if (begin == 0 && left >= kChunkScores) return;
    const int index = Warp::lane() < begin ? Warp::lane() : left + Warp::lane() - begin;
    if (index < kChunkScores) *place(index) = static_cast<Score>(-INFINITY);
    __syncwarp();
  }

  // Calls visit(score) for the lane's own, from the last to the first.
  template <class Visit>
  __device__ void for_own_scores(Visit visit) const {
#pragma unroll
    for (int i = kOwnUnits - 1; i >= 0; --i) {
      const Unit unit = *reinterpret_cast<const Unit*>(memory_ + (own_ ^ 16 * i));
#pragma unroll
      for (int j = kUnitScores - 1; j >= 0; --j) visit(static_cast<float>(unit.scores[j]));
    }
  }

  // A difference's sign needs no predicate. A zero or NaN that comes of it is positive, as no cutoff is -0.0.
  __device__ Beats beats(float first_cutoff, float second_cutoff) const {
    Beats bits{};
    for_own_scores([&](float score) {
      bits.first = __funnelshift_l(__float_as_uint(__fsub_rn(first_cutoff, score)), bits.first, 1);
      bits.second = __funnelshift_l(__float_as_uint(__fsub_rn(second_cutoff, score)), bits.second, 1);
    });
    return bits;
  }

  // By any lane: one of its own scores, or any of the chunk's.
  __device__ float own_score(int i) const {
    return static_cast<float>(*reinterpret_cast<const Score*>(memory_ + (own_ ^ i * kScoreBytes)));
  }
  __device__ float score(int index) const { return static_cast<float>(*place(index)); }

 private:
  static constexpr int kScoreBytes = sizeof(Score);
  static constexpr int kUnitScores = 16 / kScoreBytes;
  static constexpr int kStepScores = kUnitScores * Warp::kThreads;
  static constexpr int kOwnBytes = kBytes / Warp::kThreads;
  static constexpr int kOwnUnits = kOwnBytes / 16;

  struct alignas(16) Unit {
    Score scores[kUnitScores];
  };

  // Keeps both the copies and the reads in different banks.
  __device__ static unsigned swizzled(unsigned byte) { return byte ^ (byte >> 3 & 0x70); }

  __device__ char* target(int step) const { return memory_ + (target_ ^ step % 2 * 64) + step * 16 * Warp::kThreads; }
  __device__ Score* place(int index) const {
    return reinterpret_cast<Score*>(memory_ + own_ / kBytes * kBytes + swizzled(index * kScoreBytes));
  }

  char* memory_;
  unsigned target_;
  unsigned own_;
};

inline constexpr int kMaxSparseBits = 26;

// By a whole warp, whose lanes' set bits get neighbouring places, each lane's up to `end`. Calls own(place, bit) for a
// lane's own. If they are dense it calls any(is_set, place, index) for all bits instead, which keeps to different
// banks.
template <class Place, class Own, class Any>
__device__ void for_each_set_bit(std::uint32_t word, Place* end, Own own, Any any) {
  if (__builtin_expect(__any_sync(Warp::kAll, __popc(word) > kMaxSparseBits), 0)) {
    const int through = Warp::inclusive_sum(__popc(word));
#pragma unroll 4
    for (int lane = 0; lane < Warp::kThreads; ++lane) {
      const std::uint32_t rest = Warp::from_lane(word, lane) >> Warp::lane();
      any((rest & 1U) != 0, end - through + Warp::from_lane(through, lane) - __popc(rest), 32 * lane + Warp::lane());
    }
    return;
  }
#pragma unroll 1
  while (word != 0) {
    const int bit = ptx::top_bit(word);
    word ^= 1U << bit;
    own(--end, bit);
  }
}

}  // namespace kvsieve::gpu

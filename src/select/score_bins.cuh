// Sorts scores into histogram bins. A better score never gets a later bin.
#pragma once

#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/sizes.h"

namespace kvsieve::gpu {

// An integer that orders as the score does, with -0.0 equal to 0.0. The score is not NaN.
__device__ __forceinline__ int score_order(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0F));
  return bits ^ ((bits >> 31) & INT32_MAX);
}

__device__ __forceinline__ float score_of_order(int order) {
  return __int_as_float(order ^ ((order >> 31) & INT32_MAX));
}

// Both ends are in it.
struct alignas(8) ScoreRange {
  float low = -INFINITY;
  float high = INFINITY;

  // By a whole warp: the range that holds all its lanes'.
  __device__ ScoreRange widest() const {
    return {score_of_order(__reduce_min_sync(Warp::kAll, score_order(low))),
            score_of_order(__reduce_max_sync(Warp::kAll, score_order(high)))};
  }

  __device__ static ScoreRange empty() { return {INFINITY, -INFINITY}; }
};

// A histogram's first half is for positive scores and its second for negative ones, each in steps of the magnitude. In
// memory the halves are swapped, which saves an instruction on every score.
inline constexpr int kHalfBins = kNumBins / 2;

// The first bins of every selection: 64 to an octave from 2^-5 to 2^9, and 64 below. They depend on no score, so blocks
// need not agree on them, and a score can be counted as soon as it is made. One beyond them only costs time.
struct FixedBins {
  static constexpr int kShift = 17;
  static constexpr int kTopStep = 15 << 6;

  // Unless it `counts`, the score goes to a spare bin, which takes no branch. Otherwise it is not NaN. Multiplying
  // clamps it at both ends, in the pipe that has twice the integers' rate.
  __device__ static void count(int* histogram, float score, bool counts = true) {
    const float scaled = ptx::multiply_down(ptx::multiply_down_saturated(fabsf(score), 0x1p-9F), 0x1p-112F);
    const int sign = __float_as_int(__fadd_rn(score, 0.0F)) >> 31;
    const int byte = (__float_as_int(scaled) >> (kShift - 2) ^ ~sign) & 4 * (kNumBins - 1);
    atomicAdd(reinterpret_cast<int*>(reinterpret_cast<char*>(histogram) + (counts ? byte : 4 * kNumBins)), 1);
  }

  // The bits of the least magnitude in a step.
  __device__ static unsigned start(unsigned step) {
    return __float_as_uint(__uint_as_float(step << kShift) * 0x1p121F);
  }
};

// The finest bins that span a range of different scores, or its top 16 octaves. The range's ends get different bins.
class RangeBins {
 public:
  static constexpr int kTopStep = kHalfBins - 1;

  __device__ explicit RangeBins(ScoreRange range) {
    const int top = __float_as_int(fmaxf(fabsf(range.low), fabsf(range.high)));
    const int bottom = __float_as_int(fabsf(fmaxf(fmaxf(range.low, -range.high), 0.0F)));
    shift_ = lesser(greater(__clz(kTopStep) - __clz(top - bottom), 0), int{FixedBins::kShift});
    base_ = greater(bottom, top - (kHalfBins << shift_) + 1);
  }

  __device__ void count(int* histogram, float score) const {
    const int step = lesser(greater(__float_as_int(fabsf(score)) - base_, 0) >> shift_, int{kTopStep});
    atomicAdd(histogram + (score < 0.0F ? step : kNumBins - 1 - step), 1);
  }

  __device__ unsigned start(unsigned step) const { return base_ + (step << shift_); }

 private:
  int base_;
  int shift_;
};

// Of a bin that holds some score.
template <class Bins>
__device__ ScoreRange range_of_bin(const Bins& bins, int bin) {
  constexpr unsigned kInfinity = 0x7f800000;
  const bool is_negative = bin >= kHalfBins;
  const unsigned step = is_negative ? bin - kHalfBins : kHalfBins - 1 - bin;
  const float least = __uint_as_float(step == 0 ? unsigned{is_negative} : bins.start(step));
  const float most = __uint_as_float(step >= Bins::kTopStep ? kInfinity : lesser(bins.start(step + 1) - 1, kInfinity));
  return is_negative ? ScoreRange{-most, -least} : ScoreRange{least, most};
}

}  // namespace kvsieve::gpu

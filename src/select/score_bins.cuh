// Ways to sort scores into histogram bins. Bin 0 holds the best scores, and a better score never gets a later bin.
//
//   count(histogram, score)  adds the score to its bin, if it is in range
//   before(score, bin)       an int whose sign bit tells whether the score lies before that bin
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

inline constexpr int kBinBits = 10;
inline constexpr int kNumBins = 1 << kBinBits;

// An integer that orders as the score does, with -0.0 equal to 0.0. The score is not NaN.
__device__ __forceinline__ int score_order(float score) {
  const int bits = __float_as_int(__fadd_rn(score, 0.0F));
  return bits ^ ((bits >> 31) & INT32_MAX);
}

__device__ __forceinline__ float score_of_order(int order) {
  return __int_as_float(order ^ ((order >> 31) & INT32_MAX));
}

// Infinities become NaN, which fminf and fmaxf pass over.
__device__ __forceinline__ float finite_or_nan(float score) { return fmaf(score, 0.0F, score); }

// Bins of equal width around a sample of the scores. Real scores span few exponents, so these separate them far
// better than their leading bits would. Scores outside the range go to the end bins, so a poor sample only costs time.
class LinearBins {
 public:
  // Each lane passes two of the scores; warps that pass the same sample get the same bins.
  __device__ explicit LinearBins(float2 sample) {
    const float first = finite_or_nan(sample.x);
    const float second = finite_or_nan(sample.y);
    float low = fminf(fminf(first, second), FLT_MAX);
    const float high = fmaxf(fmaxf(first, second), -FLT_MAX);
    low = score_of_order(__reduce_min_sync(Warp::kAll, score_order(low)));
    high_ = score_of_order(__reduce_max_sync(Warp::kAll, score_order(high)));
    // Finite and above 0 whatever the sample, so that no score gives NaN below.
    scale_ = fminf(fmaxf(__fdividef(kSampleShare, high_ - low), FLT_MIN), FLT_MAX);
  }

  __device__ void count(int* histogram, float score) const {
    // The floats below 2^-126 are the integers, in units of 2^-149: this rounds down without a conversion.
    atomicAdd(histogram + __float_as_int(ptx::multiply_down(fraction(score), __int_as_float(kNumBins - 1))), 1);
  }

  __device__ int before(float score, int bin) const {
    return __float_as_int(fmaf(fraction(score), kNumBins - 1, static_cast<float>(-bin)));
  }

 private:
  // Thresholds often lie above the best of a small sample, so most of the spare bins go there.
  static constexpr float kShareAbove = 0.1875F;
  static constexpr float kSampleShare = 0.75F;

  __device__ float fraction(float score) const { return __saturatef(fmaf(high_ - score, scale_, kShareAbove)); }

  float high_;
  float scale_;
};

// Bins of equally many floats between two scores. Each use shrinks the range by kBinBits bits, whatever the scores.
class OrderBins {
 public:
  __device__ OrderBins(int low_order, int high_order) : low_(low_order), high_(high_order) {
    shift_ = greater(32 - __clz(static_cast<int>(distance(low_order))) - kBinBits, 0);
  }

  __device__ void count(int* histogram, float score) const {
    const int order = score_order(score);
    if (order >= low_ && order <= high_) atomicAdd(histogram + (distance(order) >> shift_), 1);
  }

  __device__ int before(float score, int bin) const {
    const int order = score_order(score);
    const bool in_earlier_bin = (order >= low_) & (distance(order) >> shift_ < static_cast<std::uint32_t>(bin));
    return (order > high_) | in_earlier_bin ? -1 : 0;
  }

 private:
  __device__ std::uint32_t distance(int order) const {
    return static_cast<std::uint32_t>(high_) - static_cast<std::uint32_t>(order);
  }

  int low_;
  int high_;
  int shift_;
};

}  // namespace kvsieve::gpu

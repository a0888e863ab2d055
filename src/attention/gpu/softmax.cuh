// A softmax that takes its logits tile by tile, in the layout of a matrix product's results: lane l has rows l / 4 and
// 8 further on, and of each 8 columns the two from 2 (l % 4) on.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

// Sets the logits to -inf whose column has no bit in its row's mask.
template <int kValues, class Mask>
__device__ __forceinline__ void mask_logits(float (&logits)[kValues], Mask first_row, Mask second_row) {
  const Mask rows[] = {first_row >> 2 * (Warp::lane() % 4), second_row >> 2 * (Warp::lane() % 4)};
#pragma unroll
  for (int i = 0; i < kValues; ++i) {
    if ((rows[i / 2 % 2] >> (i / 4 * 8 + i % 2) & 1U) == 0) logits[i] = -INFINITY;
  }
}

template <class Mask>
__device__ __forceinline__ Mask low_bits(int count) {
  return count >= static_cast<int>(8 * sizeof(Mask)) ? ~Mask{0} : (Mask{1} << greater(count, 0)) - 1;
}

template <int kValues>
__device__ __forceinline__ bool are_finite(const float (&logits)[kValues]) {
  float zeros[4] = {};
#pragma unroll
  for (int i = 0; i < kValues; ++i) zeros[i % 4] = fmaf(logits[i], 0.0F, zeros[i % 4]);
  return (zeros[0] + zeros[1]) + (zeros[2] + zeros[3]) == 0.0F;
}

// Over the four lanes that hold a row.
__device__ __forceinline__ float row_max(float value) {
  value = fmaxf(value, __shfl_xor_sync(Warp::kAll, value, 1));
  return fmaxf(value, __shfl_xor_sync(Warp::kAll, value, 2));
}

// By whole warps. Multiplying by one changes no bit, so it is skipped where it can be.
template <int kValues>
__device__ __forceinline__ void rescale(float (&sums)[kValues], float2 factors) {
  if (__all_sync(Warp::kAll, factors.x == 1.0F && factors.y == 1.0F)) return;
#pragma unroll
  for (int i = 0; i < kValues; ++i) sums[i] *= i / 2 % 2 == 0 ? factors.x : factors.y;
}

// The logarithm of a row's largest weight. float16 has so few exponents that weak keys need all of them.
template <class Half>
inline constexpr float kTopWeight = kIsBfloat<Half> ? 0.0F : 15.0F;

struct SoftmaxTotal {
  float scale;  // turns the weighted sum into the result
  float lse;    // base 2
  float top;    // the largest logit, likewise
};

// Its weights will be rounded to Half. Methods are called by whole warps. kMayBeLong is for more than kSpanKeys keys.
template <class Half, bool kMayBeLong = true>
class OnlineSoftmax {
 public:
  // Turns logits into weights. Returns the factors that bring each row's earlier weights to the same unit.
  template <int kValues>
  __device__ float2 weigh(float (&logits)[kValues], float scale_log2) {
    float factors[2];
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float tops[] = {logits[2 * row], logits[2 * row + 1]};
#pragma unroll
      for (int i = 4 + 2 * row; i < kValues; i += 4) {
        tops[0] = fmaxf(tops[0], logits[i]);
        tops[1] = fmaxf(tops[1], logits[i + 1]);
      }
      const Base before(top_[row], scale_log2);
      top_[row] = fmaxf(row_max(fmaxf(tops[0], tops[1])), top_[row]);
      const Base base(top_[row], scale_log2);
      factors[row] = ptx::exp2(before.value() - base.value());

      // The fused multiply-add below keeps what the top's product lost to rounding, which beside a huge top would
      // overflow. The next power of two loses nothing, and moves no weight further than the logits' own rounding does.
      const float power = __uint_as_float((__float_as_uint(scale_log2) + 0x007fffffU) & 0x7f800000U);
      const float scale = base.is_huge() ? power : scale_log2;
      const float shift = base.is_huge() ? fminf(-top_[row] * power, FLT_MAX) : -base.value();
      float added = 0.0F;
#pragma unroll
      for (int i = 2 * row; i < kValues; i += i % 2 == 0 ? 1 : 3) {
        logits[i] = ptx::exp2(fmaf(logits[i], scale, shift));
        added = i == 2 * row ? logits[i] : added + logits[i];
      }
      const float earlier = __fmul_rn(sum_[row], factors[row]);
      sum_[row] = earlier + added;
      if constexpr (kMayBeLong) lost_[row] = fmaf(lost_[row], factors[row], (earlier - sum_[row]) + added);
    }
    return {factors[0], factors[1]};
  }

  // Of the lane's first or second row. One that saw no key gets 0, and -inf twice.
  __device__ SoftmaxTotal total(int row, float scale_log2) const {
    const Base base(top_[row], scale_log2);
    const float unit = base.is_huge() ? 1.0F : 1.0F / (1 << static_cast<int>(kTopWeight<Half>));
    float sum = sum_[row] + lost_[row];
    sum += __shfl_xor_sync(Warp::kAll, sum, 1);
    sum += __shfl_xor_sync(Warp::kAll, sum, 2);
    return {sum == 0.0F ? 0.0F : ptx::reciprocal(sum), base.top + ptx::log2(sum * unit),
            sum == 0.0F ? -INFINITY : base.top};
  }

 private:
  // What a row's weights are relative to, in base 2.
  struct Base {
    __device__ Base(float unscaled_top, float scale_log2) {
      top = fmaxf(__fmul_rn(unscaled_top, scale_log2), -FLT_MAX);
    }

    // From here on, float32 logits are whole numbers.
    __device__ bool is_huge() const { return fabsf(top) >= 0x1p23F; }
    __device__ float value() const { return is_huge() ? top : top - kTopWeight<Half>; }

    float top;
  };

  float top_[2] = {-FLT_MAX, -FLT_MAX};  // unscaled, and finite so that -inf less it is not NaN
  float sum_[2] = {};
  float lost_[2] = {};  // to the rounding of sum_, which a long tail of weak keys would otherwise never move
};

}  // namespace kvsieve::gpu

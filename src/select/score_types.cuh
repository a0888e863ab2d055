// Reads scores of any dtype as float32, which keeps their order.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cmath>

namespace kvsieve::gpu {

// Four neighbouring scores, for one load.
template <class Score>
struct alignas(4 * sizeof(Score)) FourScores {
  Score values[4];

  __device__ float4 widened() const {
    return {static_cast<float>(values[0]), static_cast<float>(values[1]), static_cast<float>(values[2]),
            static_cast<float>(values[3])};
  }
};

// A list holds no NaN.
__device__ __forceinline__ float pickable(float score) { return fmaxf(score, -INFINITY); }

__device__ __forceinline__ float4 pickable(float4 four) {
  return {pickable(four.x), pickable(four.y), pickable(four.z), pickable(four.w)};
}

// The highest score that this one beats. Nothing is below -inf.
__device__ __forceinline__ float just_below(float score) { return nextafterf(score, -INFINITY); }

}  // namespace kvsieve::gpu

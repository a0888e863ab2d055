// Reads head weights in any of their dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "indexer/params.h"

namespace kvsieve::gpu {

__device__ __forceinline__ const void* weight_address(const PagedParams& params, int row, int head) {
  const std::int64_t index = row * params.weights_row_stride + head * params.weights_head_stride;
  return static_cast<const char*>(params.weights) + index * (params.weights_dtype == DType::kFloat32 ? 4 : 2);
}

// Heads past the last weigh nothing.
__device__ __forceinline__ float load_weight(const PagedParams& params, int row, int head) {
  if (head >= params.num_heads) return 0.0F;
  if (params.weights == nullptr) return 1.0F;
  const void* weight = weight_address(params, row, head);
  if (params.weights_dtype == DType::kFloat32) return *static_cast<const float*>(weight);
  if (params.weights_dtype == DType::kFloat16) return __half2float(*static_cast<const __half*>(weight));
  return __bfloat162float(*static_cast<const __nv_bfloat16*>(weight));
}

}  // namespace kvsieve::gpu

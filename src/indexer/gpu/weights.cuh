// Reads head weights in any of their dtypes.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "indexer/params.h"

namespace kvsieve::gpu {

// Heads past the last weigh nothing.
__device__ __forceinline__ float load_weight(const IndexerParams& params, int row, int head) {
  if (head >= params.num_heads) return 0.0F;
  const std::int64_t index = row * params.weights_row_stride + head * params.weights_head_stride;
  if (params.weights_dtype == DType::kFloat32) return static_cast<const float*>(params.weights)[index];
  if (params.weights_dtype == DType::kFloat16) return __half2float(static_cast<const __half*>(params.weights)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(params.weights)[index]);
}

}  // namespace kvsieve::gpu

// Reads a row's query and head weights. Heads past the last read as zero, which pads them to a tile.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "indexer/params.h"

namespace kvsieve::gpu {

inline constexpr int kMaxPaddedHeads = 128;
inline constexpr int kChunksPerHead = kHeadDim / 16;

// Values 16 * chunk .. 16 * chunk + 15 of a head.
__device__ __forceinline__ uint4 load_query_chunk(const IndexerParams& params, int row, int head, int chunk) {
  if (head >= params.num_heads) return {};
  const std::uint8_t* values = params.q + row * params.q_row_stride_bytes + head * params.q_head_stride_bytes;
  return reinterpret_cast<const uint4*>(values)[chunk];
}

__device__ __forceinline__ float load_weight(const IndexerParams& params, int row, int head) {
  if (head >= params.num_heads) return 0.0F;
  const std::int64_t index = row * params.weights_row_stride + head * params.weights_head_stride;
  if (params.weights_dtype == DType::kFloat32) return static_cast<const float*>(params.weights)[index];
  if (params.weights_dtype == DType::kFloat16) return __half2float(static_cast<const __half*>(params.weights)[index]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(params.weights)[index]);
}

}  // namespace kvsieve::gpu

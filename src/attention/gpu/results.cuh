// Writes what an item gives for its queries: their results, or partial ones for the merge.
#pragma once

#include "attention/gpu/tiles.cuh"
#include "attention/gpu/work_item.cuh"
#include "common/team.cuh"

namespace kvsieve::gpu {

__device__ __forceinline__ void write_lse(const AttentionLaunch& params, const WorkItem& item, int index, float lse) {
  if (index >= item.num_queries) return;
  if (item.num_pieces == 1) {
    *query_vector(params, params.lse, item, index) = lse * params.lse_unit;
  } else {
    params.scratch.partials[item.first_partial + index * item.num_pieces] = {lse, item.first_query + index, item.piece,
                                                                             item.num_pieces};
  }
}

// A warp writes a product's results for 16 queries, from value `first_value` on.
template <int kValues>
__device__ __forceinline__ void write_partial_values(const AttentionLaunch& params, const WorkItem& item,
                                                     int first_index, int first_value, const float (&sums)[kValues],
                                                     float2 scales) {
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int index = first_index + 8 * row + Warp::lane() / 4;
    if (index >= item.num_queries) break;
    float* values = params.scratch.values + (item.first_partial + index * item.num_pieces) * kLatentDim + first_value;
    float4* target = reinterpret_cast<float4*>(values) + Warp::lane() % 4;
    const float scale = row == 0 ? scales.x : scales.y;
#pragma unroll
    for (int i = 0; i < kValues; i += 8) {
      const float* own = sums + i + 2 * row;
      target[i / 2] = {own[0] * scale, own[1] * scale, own[4] * scale, own[5] * scale};
    }
  }
}

}  // namespace kvsieve::gpu

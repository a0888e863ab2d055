// Writes what an item gives for its queries: their results, or partial ones for the merge.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/gpu/work_item.cuh"
#include "common/ptx.cuh"

namespace kvsieve::gpu {

// What a sink leaves of a query's weights.
__device__ __forceinline__ float share_beside_sink(const QueryParams& params, int query, float lse) {
  constexpr float kLog2E = 1.442695041F;
  if (params.sinks.data == nullptr || lse == -INFINITY) return 1.0F;
  return ptx::reciprocal(1.0F + ptx::exp2(fmaf(*params.sinks.at(0, params.num_heads.remainder(query)), kLog2E, -lse)));
}

// Turns the weighted sum of query `index` into its result, or its partial one.
template <class Launch>
__device__ __forceinline__ float result_scale(const Launch& params, const WorkItem& item, int index,
                                              OnlineSoftmax::Total total) {
  if (kIsDense<Launch> || item.num_pieces > 1) return total.scale;
  return total.scale * share_beside_sink(params, item.first_query + index, total.lse);
}

template <class Launch>
__device__ __forceinline__ void write_lse(const Launch& params, const WorkItem& item, int index,
                                          OnlineSoftmax::Total total) {
  if (index >= item.num_queries) return;
  const int query = item.first_query + index;
  if (item.num_pieces > 1) {
    params.scratch.partials[item.first_partial + index * item.num_pieces] = {
        total.lse, total.top, query, static_cast<std::uint16_t>(item.piece),
        static_cast<std::uint16_t>(item.num_pieces)};
    return;
  }
  *query_vector(params, params.lse, query) = total.lse * params.lse_unit;
  if (params.max_logits.data != nullptr) *query_vector(params, params.max_logits, query) = total.top * params.lse_unit;
}

__device__ __forceinline__ float* partial_values(const AttentionScratch& scratch, const WorkItem& item, int index) {
  return scratch.values + (item.first_partial + index * item.num_pieces) * kLatentDim;
}

}  // namespace kvsieve::gpu

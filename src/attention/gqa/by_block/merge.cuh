// Joins a query's results over its picks, in their order.
#pragma once

#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/gqa/by_block/launch.h"

namespace kvsieve::gpu::by_block {

// Half a warp takes a query of the slab. A lane has a chunk of its values, and the total of one pick in 16.
template <class Half>
__device__ __forceinline__ void merge_picks(const Launch& params, int query) {
  constexpr int kLanes = Scratch::kChunks;
  const int chunk = Warp::lane() % kLanes;
  const int slab_row = params.pick_queries.quotient(query);
  const int head = params.pick_queries.remainder(query);
  const int row = params.first_row + slab_row;
  const int num_blocks = ceil_div(params.paging.length(row), kKeys);
  const auto result_of = [&](int entry) {
    return (slab_row * params.width + lesser(entry, params.width - 1)) * params.heads_per_key + head;
  };

  float top = -FLT_MAX;
  float sum = 0.0F;
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < params.width; first += kLanes) {
    // The result of an unseen pick was never written.
    const bool is_seen =
        first + chunk < params.width && params.block(row, params.key_head, first + chunk).below(num_blocks);
    const PickTotal total = is_seen ? params.scratch.totals[result_of(first + chunk)] : PickTotal{-INFINITY, 0.0F};
    const unsigned seen = __ballot_sync(Warp::kAll, is_seen) >> (Warp::lane() & kLanes);
    uint4 chunks[kLanes] = {};
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      if ((seen >> i & 1U) != 0)
        chunks[i] =
            __ldcs(reinterpret_cast<const uint4*>(params.scratch.values) + result_of(first + i) * kLanes + chunk);
    }

    float raised = fmaxf(top, total.lse);
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2)
      raised = fmaxf(raised, __shfl_xor_sync(Warp::kAll, raised, distance));
    const float factor = ptx::exp2(top - raised);
    const float weight = ptx::exp2(total.lse - raised);
    top = raised;
    sum = fmaf(sum, factor, warp_sum<kLanes>(weight));
    for (float& value : sums) value *= factor;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float share = __shfl_sync(Warp::kAll, weight * total.scale, i, kLanes);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 pair = __half22float2(reinterpret_cast<const __half2*>(chunks + i)[j]);
        sums[2 * j] = fmaf(pair.x, share, sums[2 * j]);
        sums[2 * j + 1] = fmaf(pair.y, share, sums[2 * j + 1]);
      }
    }
  }

  const int whole_head = params.key_head * params.heads_per_key + head;
  const float scale = sum == 0.0F ? 0.0F : params.values.scale(params.key_head) * ptx::reciprocal(sum);
  auto* const pairs = reinterpret_cast<std::uint32_t*>(params.out.at(row, whole_head)) + chunk / 4 * 16 + chunk % 4;
#pragma unroll
  for (int j = 0; j < 4; ++j) pairs[4 * j] = pack_pair<Half>(sums[2 * j] * scale, sums[2 * j + 1] * scale);
  if (chunk == 0) params.write_lse(row, whole_head, top + ptx::log2(sum), top);
}

}  // namespace kvsieve::gpu::by_block

// Reads a row's query as 8-bit values and head weights. Heads past the last read as zero, which pads them to a tile.
#pragma once

#include <cstdint>

#include "indexer/gpu/fp4.cuh"
#include "indexer/gpu/weights.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

inline constexpr int kMaxPaddedHeads = 128;

// Values 16 * chunk .. 16 * chunk + 15 of a head.
__device__ __forceinline__ uint4 load_query_chunk(const PagedParams& params, bool has_nibbles, int row, int head,
                                                  int chunk) {
  const bool is_padding = head >= params.num_heads;
  if (!has_nibbles) return is_padding ? uint4{} : reinterpret_cast<const uint4*>(params.query(row, head))[chunk];

  const uint2 codes = is_padding ? uint2{} : reinterpret_cast<const uint2*>(params.query(row, head))[chunk];
  const E2m1Table table = Fp4Scales(load_query_scales(params, row, head)).table(chunk / 2);
  const uint2 front = table.unpack(codes.x);
  const uint2 back = table.unpack(codes.y);
  return {front.x, front.y, back.x, back.y};
}

// The weight that goes with those values.
__device__ __forceinline__ float load_query_weight(const PagedParams& params, bool has_nibbles, int row, int head) {
  const float weight = load_weight(params, row, head);
  return has_nibbles ? weight * Fp4Scales(load_query_scales(params, row, head)).factor() : weight;
}

}  // namespace kvsieve::gpu

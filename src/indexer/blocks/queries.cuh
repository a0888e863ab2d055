// What both GPU back ends know of a slab's rows and queries.
#pragma once

#include <cmath>
#include <cstdint>

#include "indexer/blocks/maxima.h"
#include "indexer/ranks/row_groups.cuh"

namespace kvsieve::gpu {

// For RowGroups::plan. The row's own block writes its lengths, and its ranks if it gets all of its blocks.
__device__ inline RowKeys describe_row(const BlockMaxima& maxima, int row, bool is_own) {
  const RowKeys keys = paged_keys_of(maxima.indexer, row, maxima.indexer.max_length);
  const int blocks = maxima.picks.blocks_in(keys.length);
  if (is_own) maxima.write_lengths(row, blocks);
  if (blocks > maxima.picks.k) return keys;
#pragma unroll 1
  for (int head = 0; is_own && head < maxima.indexer.num_heads; ++head) {
    auto* ranks = reinterpret_cast<float4*>(maxima.slab.ranks_of(maxima.slab.list_of(row) + head));
#pragma unroll 1
    for (int i = 0; 4 * i < blocks; ++i) ranks[i] = {INFINITY, INFINITY, INFINITY, INFINITY};
  }
  return {};
}

// One of a group's queries. Those past its last have no values and see no keys.
struct GroupQuery {
  const std::uint8_t* values = nullptr;
  int length = 0;

  __device__ GroupQuery(const PagedParams& params, const GroupPart& group, unsigned index) {
    const auto member = static_cast<int>(index / params.num_heads);
    if (member >= group.num_rows) return;
    values = params.query(group.first_row + member, static_cast<int>(index % params.num_heads));
    length = params.seq_lens.raw(group.first_row + member).clamped(params.max_length);
  }
};

}  // namespace kvsieve::gpu

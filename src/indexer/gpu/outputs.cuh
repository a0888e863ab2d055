// Writes index_topk's outputs.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/team.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// Writes one entry of a row; slot -1 is padding.
__device__ __forceinline__ void write_pick(const IndexerParams& params, const TopkParams& topk, int row, int index,
                                           int slot, int position, float score) {
  topk.slots.row(row)[index] = topk.result(params, row, slot, position);
  if (topk.positions.data != nullptr) topk.positions.row(row)[index] = position;
  if (topk.scores.data != nullptr) topk.scores.row(row)[index] = score;
}

// Whether a row's whole output can be written as 16-byte groups of slots.
__device__ __forceinline__ bool takes_four_slots(const TopkParams& topk, int row) {
  return topk.positions.data == nullptr && topk.scores.data == nullptr && (topk.k & 3) == 0 &&
         reinterpret_cast<std::uintptr_t>(topk.slots.row(row)) % 16 == 0;
}

// The team writes a row from the picks of a list whose tags are positions, or slots if there is no `line`.
template <class List>
__device__ void write_picks(const IndexerParams& params, const TopkParams& topk, int row, const TableLine* line,
                            const List& list, int count) {
  if (takes_four_slots(topk, row)) {
    int* results = topk.slots.row(row);
    list.for_four_picks(count, topk.k, [&](int i, float4, int4 tags) {
      if (line != nullptr) {
        const auto page = [&](int tag) { return tag >= 0 ? line->page(params.cache, tag) : no_page(); };
        const auto result = [&](RawIndex id, int tag) {
          return topk.result(params, row, slot_on(id, params.cache, tag), tag);
        };
        const RawIndex ids[4] = {page(tags.x), page(tags.y), page(tags.z), page(tags.w)};
        tags = {result(ids[0], tags.x), result(ids[1], tags.y), result(ids[2], tags.z), result(ids[3], tags.w)};
      }
      *reinterpret_cast<int4*>(results + i) = tags;
    });
    return;
  }
#pragma unroll 1
  for (int i = Team::thread(); i < topk.k; i += Team::kThreads) {
    float score = -INFINITY;
    int tag = -1;
    if (i < count) list.entries().get(list.picks()[i], score, tag);
    write_pick(params, topk, row, i, line != nullptr && tag >= 0 ? line->slot(params.cache, tag) : tag, tag, score);
  }
}

}  // namespace kvsieve::gpu

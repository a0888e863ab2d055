// Writes index_topk's outputs.
#pragma once

#include <cstdint>

#include "indexer/params.h"

namespace kvsieve::gpu {

// Writes one entry of a row; slot -1 is padding.
__device__ __forceinline__ void write_pick(const TopkParams& topk, int row, int index, int slot, int position,
                                           float score) {
  topk.slots.row(row)[index] = slot;
  if (topk.positions.data != nullptr) topk.positions.row(row)[index] = position;
  if (topk.scores.data != nullptr) topk.scores.row(row)[index] = score;
}

// Whether a row's whole output can be written as 16-byte groups of slots.
__device__ __forceinline__ bool takes_four_slots(const TopkParams& topk, int row) {
  return topk.positions.data == nullptr && topk.scores.data == nullptr && (topk.k & 3) == 0 &&
         reinterpret_cast<std::uintptr_t>(topk.slots.row(row)) % 16 == 0;
}

}  // namespace kvsieve::gpu

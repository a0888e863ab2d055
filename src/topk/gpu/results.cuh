// Writes a row's picks in the form that the call asks for.
#pragma once

#include <cstdint>

#include "topk/params.h"

namespace kvsieve::gpu {

// The whole block writes MiniMax's pages of a row.
template <class PositionOf>
__device__ void write_block_pages(const SelectionParams& params, int row, int count, PositionOf position_of) {
  const Divisor pages_each = params.block_pages.pages_per_block;
  const unsigned width = params.k * pages_each;
  std::int32_t* entries = params.block_pages.page_table + std::int64_t{row} * width;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < width; i += blockDim.x) {
    const int pick = pages_each.quotient(static_cast<int>(i));
    entries[i] =
        params.block_page(row, pick < count ? position_of(pick) : -1, pages_each.remainder(static_cast<int>(i)));
  }
  if (threadIdx.x == blockDim.x - 1) {
    params.block_pages.key_counts[row] = params.key_count(row, count, count > 0 ? position_of(count - 1) : 0);
  }
}

// The whole block writes a row, whose pick i is at position_of(i). Returns whether this thread
// met a pick that is unseen; the row must then be picked again without those.
template <class PositionOf>
__device__ bool write_entries(const SelectionParams& params, int row, int count, PositionOf position_of) {
  constexpr int kBatch = 4;
  const ResultMap map = params.result_map(row);
  const bool has_pages = map.pages.data != nullptr;
  std::int32_t* out = params.out_row(row);
  std::int32_t* out_positions = params.out_positions + row * params.out_positions_stride;
  const int threads = static_cast<int>(blockDim.x);
  const int end = params.k;
  bool met_unseen = false;
#pragma unroll 1
  for (int first = static_cast<int>(threadIdx.x); first < end; first += kBatch * threads) {
    int positions[kBatch];
    RawIndex pages[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      positions[j] = first + j * threads < count ? position_of(first + j * threads) : -1;
      if (has_pages && positions[j] >= 0) pages[j] = map.page(positions[j]);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const int i = first + j * threads;
      int result = -1;
      if (positions[j] >= 0) result = has_pages ? map.slot_on(pages[j], positions[j]) : map.result(positions[j]);
      met_unseen |= has_pages && positions[j] >= 0 && result < 0;
      if (i < end) out[i] = result;
      if (i < end && params.out_positions != nullptr) out_positions[i] = positions[j];
    }
  }
  return met_unseen;
}

// The same, in either form.
template <class PositionOf>
__device__ bool write_results(const SelectionParams& params, int row, int count, PositionOf position_of) {
  if (params.block_pages.page_table == nullptr) return write_entries(params, row, count, position_of);
  write_block_pages(params, row, count, position_of);
  return false;
}

}  // namespace kvsieve::gpu

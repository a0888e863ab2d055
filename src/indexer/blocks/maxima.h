// The first step of index_topk_blocks: each head's maximum in each block of keys, for a slab of rows.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "indexer/params.h"
#include "kvsieve/context.h"

namespace kvsieve {

struct BlockPicks {
  int k = 0;
  int shift = 0;  // a block has 1 << shift keys
  KeptEnds keep;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int blocks_in(int length) const { return (length + (1 << shift) - 1) >> shift; }

  // A maximum is finite or -inf, so nothing ties with a block that is kept.
  [[nodiscard]] KVSIEVE_HOST_DEVICE float rank(int block, int num_blocks, float maximum) const {
    return num_blocks <= k || block < keep.first || block >= num_blocks - keep.last ? INFINITY : maximum;
  }
};

// Neighbouring rows of one request, which a GPU scores together.
struct alignas(16) RowGroup {
  int first_row;
  int num_rows;
  int num_blocks;
  int cost_before;  // of the earlier groups
};

// A query is one head of one row. They count from the slab's first.
struct BlockMaxima {
  PagedParams indexer;
  UnscaledKeys format;
  BlockPicks picks;
  RowRange rows;
  int width = 0;
  RowGroup* groups = nullptr;       // [rows + 1]; the first has the number of the others, and their cost
  std::int32_t* lengths = nullptr;  // [queries], in blocks
  float* ranks = nullptr;           // [queries, width], as far as those lengths

  BlockMaxima(const IndexerParams& params, BlockPicks block_picks)
      : indexer(static_cast<const PagedParams&>(params)),
        format(params.unscaled),
        picks(block_picks),
        width(round_up(picks.blocks_in(params.max_length), 4)) {}

  [[nodiscard]] int bytes_for(int num_rows) const {
    return static_cast<int>(sizeof(RowGroup)) * (num_rows + 2) + 4 * indexer.num_heads * (width + 1) * num_rows;
  }

  [[nodiscard]] int rows_in(int bytes) const { return (bytes - bytes_for(0)) / (bytes_for(1) - bytes_for(0)); }

  // `memory` is aligned to 16 bytes.
  void place(RowRange slab, void* memory) {
    rows = slab;
    const auto groups_part = gpu::WorkspacePart{}.then(sizeof(RowGroup) * (rows.end - rows.begin + 1));
    const auto lengths_part = groups_part.then(sizeof(std::int32_t) * num_queries());
    groups = groups_part.in<RowGroup>(memory);
    lengths = lengths_part.in<std::int32_t>(memory);
    ranks = lengths_part.then(0, 16).in<float>(memory);
  }

  [[nodiscard]] int num_queries() const { return query_of(rows.end); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int query_of(int row) const { return (row - rows.begin) * indexer.num_heads; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE float* ranks_of(int query) const { return ranks + std::ptrdiff_t{query} * width; }

  // Returns the row's blocks.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int write_lengths(int row) const {
    const int blocks = picks.blocks_in(WantedCandidates::length_of(indexer, row));
    for (int head = 0; head < indexer.num_heads; ++head) lengths[query_of(row) + head] = blocks;
    return blocks;
  }
};

namespace cpu {
void write_maxima(const BlockMaxima& maxima, const Context& context);
}  // namespace cpu

namespace gpu {
void write_maxima(const BlockMaxima& maxima, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

// The tables of candidate blocks as a call, and how the CPU writes them.
#include "indexer/candidates/tables.h"

#include <algorithm>
#include <cstddef>

#include "base/checks.h"
#include "cpu/threads.h"

namespace kvsieve {

IndexerParams CandidateTables::as_call(UnscaledKeys unscaled) const {
  IndexerParams call;
  call.unscaled = unscaled;
  static_cast<PagedParams&>(call) = indexer;
  call.num_rows = num_rows;
  call.q = indexer.query(first_row, 0);
  call.weights = static_cast<const std::byte*>(indexer.weights) +
                 first_row * indexer.weights_row_stride * element_bytes(indexer.weights_dtype);
  if (indexer.q_scales != nullptr) call.q_scales += first_row * indexer.q_scales_row_stride;

  use_own_tables(call, granules, shape.width, shape.granule_shift);
  call.seq_lens = {lengths};
  call.max_length = shape.max_length;
  call.expected_length = std::min(indexer.expected_length, shape.max_length);
  return call;
}

namespace cpu {

SeenBlocks seen_blocks(const GivenCandidates& given, int row, int length) {
  SeenBlocks seen;
  std::vector<int>& blocks = seen.blocks;
  for (int i = 0; i < given.count; ++i) {
    if (const RawIndex block = given.lines[row].raw(i); block.below(given.in_row(length))) blocks.push_back(block.low);
  }
  std::ranges::sort(blocks);
  blocks.erase(std::ranges::unique(blocks).begin(), blocks.end());
  const bool has_last = !blocks.empty() && blocks.back() == given.in_row(length) - 1;
  seen.num_keys = keys_in_blocks(given, static_cast<int>(blocks.size()), has_last, length);
  return seen;
}

void write_tables(const CandidateTables& tables, const Context& context) {
  parallel_for(tables.num_rows, context.num_threads, [&](std::int64_t task) {
    const int row = static_cast<int>(task);
    const int length = tables.indexer.length(tables.first_row + row);
    const TableLine line = length > 0 ? tables.indexer.table_line(tables.first_row + row) : TableLine{};
    const SeenBlocks seen = seen_blocks(tables.given, tables.first_row + row, length);
    const int count = static_cast<int>(seen.blocks.size());
    for (int rank = 0; rank < count; ++rank) tables.write_block(row, rank, seen.blocks[rank], length, line);
    std::fill(tables.granules.row(row) + tables.end_of(count), tables.granules.row(row + 1), -1);
    tables.lengths[row] = seen.num_keys;
  });
}

void restore_positions(const CandidateTables& tables, const TopkParams& topk, const Context& /*context*/) {
  for (int row = 0; row < tables.num_rows; ++row) {
    for (int i = 0; i < topk.k; ++i) tables.restore(row, topk.positions.row(row)[i]);
  }
}

}  // namespace cpu
}  // namespace kvsieve

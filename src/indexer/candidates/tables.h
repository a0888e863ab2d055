// index_topk among candidate blocks. Each row gets a table of its own, which lists the granules of its blocks in order,
// so that to the scorers it is an ordinary row of just those keys.
#pragma once

#include <cstdint>
#include <vector>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "indexer/costs.h"
#include "indexer/params.h"
#include "kvsieve/context.h"
#include "kvsieve/limits.h"

namespace kvsieve {

// What a row needs room for: its length, its blocks and their granules.
struct TableShape {
  static constexpr int kMaxRowBytes = 4 * (1 + kMaxCandidates * (1 + kMaxCandidateSize));

  TableShape(CandidateBlocks blocks, int page_shift, int table_keys)
      : granule_shift(lesser(blocks.shift, page_shift)),
        max_blocks(lesser(blocks.count, blocks.in_row(table_keys))),
        width(max_blocks << (blocks.shift - granule_shift)),
        max_length(lesser(blocks.max_keys(), table_keys)) {}

  [[nodiscard]] int row_bytes() const { return 4 * (1 + max_blocks + width); }

  // A slab is the rows whose tables exist at one time. All but the last are of this size.
  [[nodiscard]] int slab_rows(int num_rows, int room_bytes) const {
    return lesser(lesser(num_rows, gpu::kMaxLaunchRows), room_bytes / row_bytes());
  }

  template <class Visit>
  void for_slabs(int num_rows, int room_bytes, Visit visit) const {
    for (int begin = 0, count = 0; begin < num_rows; begin += count) {
      count = slab_rows(num_rows - begin, room_bytes);
      visit(RowRange{begin, begin + count});
    }
  }

  int granule_shift;
  int max_blocks;
  int width;  // in granules
  int max_length;
};

// The tables of a slab. Its rows count from 0 here, and a block's rank is its place among those that its row sees.
struct CandidateTables {
  CandidateTables(const PagedParams& call, const GivenCandidates& candidates, const TableShape& table_shape,
                  RowRange rows, void* memory)
      : indexer(call),
        given(candidates),
        shape(table_shape),
        first_row(rows.begin),
        num_rows(rows.end - rows.begin),
        lengths(static_cast<std::int32_t*>(memory)),
        blocks{lengths + num_rows, shape.max_blocks},
        granules{blocks.row(num_rows), shape.width} {}

  // `length` and `line` are the row's in the call. Block -1 has no keys.
  KVSIEVE_HOST_DEVICE void write_block(int row, int rank, int block, int length, const TableLine& line) const {
    const int parts_shift = given.shift - shape.granule_shift;
    blocks.row(row)[rank] = block;
    KVSIEVE_ROLLED
    for (int part = 0; part < 1 << parts_shift; ++part) {
      const int position = (block << given.shift) + (part << shape.granule_shift);
      const int slot = block >= 0 && position < length ? line.slot(indexer.cache, position) : -1;
      granules.row(row)[(rank << parts_shift) + part] = slot >> shape.granule_shift;  // -1 stays
    }
  }

  // The first granule after so many blocks. The rest of a line gets -1.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int end_of(int num_blocks) const {
    return num_blocks << (given.shift - shape.granule_shift);
  }

  // From a position in the row's table to that in its request. -1 stays.
  KVSIEVE_HOST_DEVICE void restore(int row, std::int32_t& position) const {
    if (position < 0) return;
    position = (blocks.row(row)[position >> given.shift] << given.shift) + (position & (given.size() - 1));
  }

  // The slab as a call of its own, in which each row is a request.
  [[nodiscard]] IndexerParams as_call(UnscaledKeys unscaled) const;

  PagedParams indexer;
  GivenCandidates given;
  TableShape shape;
  int first_row;
  int num_rows;
  std::int32_t* lengths;
  OutputRows<std::int32_t> blocks;
  OutputRows<std::int32_t> granules;
};

// The keys in so many of a row's blocks. Only its last may be partly filled.
KVSIEVE_HOST_DEVICE int keys_in_blocks(CandidateBlocks blocks, int count, bool has_last, int length) {
  return (count << blocks.shift) - (has_last ? -length & (blocks.size() - 1) : 0);
}

// restore_positions takes the slab's outputs, after its picks are written.
namespace cpu {
inline constexpr int kTableRoomBytes = 16 << 20;

struct SeenBlocks {
  std::vector<int> blocks;  // ascending, each once
  int num_keys = 0;
};
SeenBlocks seen_blocks(const GivenCandidates& given, int row, int length);

void write_tables(const CandidateTables& tables, const Context& context);
void restore_positions(const CandidateTables& tables, const TopkParams& topk, const Context& context);
}  // namespace cpu

namespace gpu {
// GroupScratch can spare this much, with shorter chunks.
inline int table_room_bytes(int num_sms) {
  return greater(max_blocks(num_sms) * (256 << 10), round_up(TableShape::kMaxRowBytes, 1024));
}

void write_tables(const CandidateTables& tables, const Context& context);
void restore_positions(const CandidateTables& tables, const TopkParams& topk, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

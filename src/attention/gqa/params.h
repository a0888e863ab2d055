// Checked arguments of grouped-query attention, the one reading of its picks, and the back ends that take them.
#pragma once

#include <cstdint>

#include "attention/params.h"
#include "cuda/device.h"
#include "kvsieve/context.h"
#include "paging/paged_rows.h"

namespace kvsieve {

// The keys or the values. Strides are in bytes.
struct HeadCache {
  const std::uint8_t* data = nullptr;
  std::int64_t page_stride = 0;
  std::int64_t slot_stride = 0;
  std::int64_t head_stride = 0;

  float own_scale = 1.0F;
  const float* scales = nullptr;  // in its place, if given
  std::int64_t scales_stride = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE const std::uint8_t* at(int page, int offset, int key_head) const {
    return data + page * page_stride + offset * slot_stride + key_head * head_stride;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE float scale(int key_head) const {
    return scales != nullptr ? scales[key_head * scales_stride] : own_scale;
  }
};

// What one key head of a row attends to. Its positions count the slots, or the keys of the blocks, end to end.
struct RowPicks {
  IndexArray entries;
  int num_positions = 0;
  int seq_len = 0;  // this and the next are for blocks
  TableLine line;
};

// A key's slot, or its page and its offset. Nothing waits for the last load until GqaParams::resolved is called.
struct KeyEntry {
  RawIndex index{.low = -1};
  int offset = 0;
};

struct PageAndOffset {
  int page = -1;  // -1 for a key that is unseen
  int offset = 0;
};

struct GqaParams : QueryParams {
  int num_key_heads = 0;
  int heads_per_key = 0;
  bool is_fp8 = false;  // or the caches have the dtype of the queries
  HeadCache keys;
  HeadCache values;
  Divisor page_size;
  int num_slots = 0;

  IndexLines picks;  // of key head 0
  std::int64_t picks_head_stride = 0;
  int width = 0;
  IndexArray counts;  // optional, [rows]

  bool has_blocks = false;
  Divisor block_size;    // times the width, at most kMaxRowLength
  IndexerParams paging;  // with blocks: the rows' lengths and pages

  [[nodiscard]] KVSIEVE_HOST_DEVICE RowPicks picks_of(int row, int key_head) const {
    const IndexArray entries = picks[row].shifted(key_head * picks_head_stride);
    if (!has_blocks) return {entries, counts.raw_or(true, row, width).clamped(width), 0, {}};
    const int seq_len = paging.length(row);
    return {entries, width * block_size, seq_len, seq_len > 0 ? paging.table_line(row) : TableLine{}};
  }

  // `position` is below the row's num_positions.
  [[nodiscard]] KVSIEVE_HOST_DEVICE KeyEntry find(const RowPicks& row, int position) const {
    if (!has_blocks) return {row.entries.raw(position), 0};
    const RawIndex block = row.entries.raw(block_size.quotient(position));
    if (!block.below(block_size.quotient(row.seq_len + block_size - 1))) return {};
    const int token = block.low * block_size + block_size.remainder(position);
    return token < row.seq_len ? KeyEntry{row.line.page(paging.cache, token), paging.cache.offset_of(token)}
                               : KeyEntry{};
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE PageAndOffset resolved(KeyEntry key) const {
    if (!key.index.below(has_blocks ? paging.cache.num_pages : num_slots)) return {};
    if (has_blocks) return {key.index.low, key.offset};
    return {page_size.quotient(key.index.low), page_size.remainder(key.index.low)};
  }
};

// There are rows, and on CUDA the device is current.
namespace cpu {
void attend(const GqaParams& params, const Context& context);
}

namespace gpu {
void attend(Backend backend, const GqaParams& params, const Context& context);
}

}  // namespace kvsieve

// Exact top-k on scores that the caller already holds.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kvsieve/context.h"
#include "kvsieve/limits.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// All on one device, and all but the scores optional. Lengths, tables and indices are int32 or int64.
struct SelectionInputs {
  Tensor scores{};   // float32, float16 or bfloat16 [rows, width]
  Tensor lengths{};  // [rows]; by default a row runs to the end of the width
  Tensor starts{};   // [rows]: the column of each row's position 0

  // [rows, pages]: position p becomes the slot block_table[t, p / page_size] * page_size + p % page_size.
  Tensor block_table{};
  std::int64_t page_size = 1;
  Tensor table_rows{};    // [rows]: row t uses line table_rows[t] of a table with any number of lines
  Tensor table_starts{};  // [rows]: the table's column for the page of position 0

  Tensor offsets{};  // [rows], without a table: added to each row's positions

  // Whether NaN ranks as -inf and -inf can be picked, so that a row gets k picks or all of its positions.
  // Otherwise neither is ever picked, however short the row.
  bool fill = false;
};

// Each is int32 [rows, k]: a row's picks in ascending position, packed at the front, then -1.
struct SelectionOutputs {
  Tensor out{};            // slots, or without a table positions plus the row's offset
  Tensor out_positions{};  // optional
};

// Picks each row's k best scores, exactly. Equal scores go to the lower position.
void topk(const SelectionInputs& inputs, std::int64_t k, const SelectionOutputs& outputs, const Context& context = {});

// The workspace that topk needs for scores [num_rows, width], and the MiniMax calls for heads * batch rows of `width`
// blocks. It is 0, and the context needs none, unless a GPU may split a few very wide rows. A workspace for index_topk
// with this k is always enough.
std::size_t topk_workspace_bytes(Device device, std::int64_t num_rows, std::int64_t width, std::int64_t k);

// MiniMax-M3 scores blocks of keys, and each head picks its own.
struct MinimaxInputs {
  Tensor score{};               // float32, float16 or bfloat16 [heads, batch, blocks]
  Tensor seq_lens{};            // [batch], in keys
  std::int64_t block_size = 0;  // the keys in a block
};

// Writes each head's `topk` best blocks to `out`, int32 [heads, batch, topk], ascending and then -1. NaN ranks as -inf,
// and -inf can be picked.
void minimax_decode_topk(const MinimaxInputs& inputs, std::int64_t topk, const Tensor& out,
                         const Context& context = {});

struct MinimaxPaging {
  Tensor req_to_token{};       // [lines, keys]: each key's slot
  Tensor slot_ids{};           // [batch]: each request's line
  std::int64_t page_size = 1;  // divides the block size
};

// Contiguous int32. Row b * heads + h is head h of request b.
struct MinimaxPageOutputs {
  Tensor page_table{};  // [batch * heads, topk * block_size / page_size]: page * heads + h, then -1
  Tensor key_counts{};  // [batch * heads]: the keys in the picked blocks
};

// Picks as minimax_decode_topk does, and writes the pages of the picked blocks.
void minimax_decode_topk_page_table(const MinimaxInputs& inputs, const MinimaxPaging& paging, std::int64_t topk,
                                    const MinimaxPageOutputs& outputs, const Context& context = {});

}  // namespace kvsieve

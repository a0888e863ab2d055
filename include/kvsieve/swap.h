// Hierarchical caches: all of attention's tokens live in host memory, and each request has a small buffer of them on
// the device. docs/reference/swap.md has the rules.
//
// A cache is [pages, page_size, n] or [pages, page_size, 1, n]: float16 or bfloat16 with n up to 65,536, or one of the
// packed caches of kvsieve/mla_cache.h. Two caches of one call hold the same kind of token, and each has its own page
// size. When a call runs on CUDA, a cache on the CPU must be pinned and mapped. An index is int32 or int64.
#pragma once

#include <cstdint>
#include <optional>

#include "kvsieve/context.h"
#include "kvsieve/mla_cache.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

inline constexpr int kMaxBufferSize = 1 << 14;  // the entries in a request's buffer
inline constexpr int kMaxSwapRows = 1 << 16;

// What the buffers of one layer hold. A request owns one line of it, of host_table and of buffer_slots.
struct SwapState {
  Tensor held;   // int32 [lines, at least buffer_size]: the position that each entry holds, or -1
  Tensor order;  // int16 [lines, buffer_size]: the entries, least recently used first
};

struct SwapInputs {
  Tensor host_cache;    // every token of a request but its newest
  Tensor positions;     // index [rows, k] or [rows, 1, k]: the picks, in any order, with -1 anywhere; k <= buffer_size
  Tensor seq_lens;      // index [rows], the newest token included
  Tensor host_table;    // index [lines, pages]: each request's pages in host_cache
  Tensor buffer_slots;  // int32 [lines, at least buffer_size + 1]: each entry's slot in `cache`
  Tensor table_rows{};  // optional index [rows]: each row's line, or -1 for padding
  Tensor num_rows{};    // optional index [1]: the rows from this one on are padding
  std::optional<std::int64_t> page_size{};  // the tokens in a page of host_table; by default that of host_cache
  std::optional<MlaCacheFormat> format{};   // of both caches, where their width does not tell it
};

struct SwapOutputs {
  Tensor slots;    // int32 [rows, k]: each pick's slot in `cache`, or -1
  Tensor sources;  // int32 [rows, k]: the slot in host_cache that was copied there, or -1
};

// Brings each row's picks into its request's buffer: keeps the hits, evicts the least recently used entries and copies
// the misses in. The caller has stored the newest token in entry min(seq_len - 1, buffer_size). Needs no workspace.
void swap_in(const Tensor& cache, const SwapInputs& inputs, const SwapState& state, const SwapOutputs& outputs,
             const Context& context = {});

// Readies the lines `table_rows`, an index [n] in which -1 is skipped, for new requests; all lines if it is left out.
// Their first `resident` entries hold the positions of the same numbers, and the rest are empty. The state may have a
// first dimension of layers.
void reset_swap_state(const SwapState& state, const Tensor& table_rows = {}, std::int64_t resident = 0,
                      const Context& context = {});

// Copies the token in each of `source_slots` to its counterpart in `slots`. They are indices of one shape, [n], [rows,
// k] or [rows, 1, k], and the call runs on their device. A pair with a slot outside its cache, such as -1, is skipped.
void copy_mla_tokens(const Tensor& cache, const Tensor& source, const Tensor& slots, const Tensor& source_slots,
                     const Context& context = {}, std::optional<MlaCacheFormat> format = {});

// out = mapping[slots], and -1 where a slot is outside the mapping or maps to no slot. `slots` is an index [n], [rows,
// k] or [rows, 1, k], and `mapping` an index [m]. `out` is int32 in the shape of `slots`, and may be that very tensor.
void remap_slots(const Tensor& slots, const Tensor& mapping, const Tensor& out, const Context& context = {});

}  // namespace kvsieve

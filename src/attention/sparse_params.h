// Checked arguments of sparse attention as the back ends take them, and the one reading of the slots that they share.
#pragma once

#include <cstdint>

#include "attention/params.h"
#include "base/divisor.h"
#include "base/index_array.h"
#include "base/portability.h"

namespace kvsieve {

// A token has two parts, whatever its format. Both are [pages, page_size], with strides in units of two bytes. On CUDA
// every part starts at a multiple of 16 bytes, but for V4's scales, which start at a multiple of 8.
struct TokenCache {
  Vectors<const std::uint16_t> values;  // the latent values; in a packed cache, up to the scales
  Vectors<const std::uint16_t> rest;    // the rope values, or null without them; in a packed cache, from the scales on
  Divisor page_size;
  int num_slots = 0;
  TokenFormat format = kHalfTokens;
};

// A cache, and the slots in it that each row attends to.
struct SlotList {
  TokenCache cache;
  IndexArray slots;             // row 0
  std::int64_t row_stride = 0;  // in elements
  int width = 0;                // at most kMaxRowLength; 0 for a list that is left out
  IndexArray counts;            // optional, [rows]

  // How many of a row's first entries count.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int count(int row) const { return counts.raw_or(true, row, width).clamped(width); }

  // An entry below count(row). Its token is unseen unless it is below(cache.num_slots).
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex slot(int row, int index) const {
    return slots.shifted(row * row_stride).raw(index);
  }
};

struct SparseParams : QueryParams {
  SlotList lists[2];  // NOLINT(*-avoid-c-arrays): kernels read it
};

}  // namespace kvsieve

// Checked arguments as the indexer's back ends take them.
#pragma once

#include <cstdint>

#include "base/index_array.h"
#include "base/portability.h"
#include "paging/paged_rows.h"

namespace kvsieve {

// A shorter prefix saves less than it costs to score the rest of each row apart.
inline constexpr int kMinSharedKeys = 2048;

// What find_prefix_groups wrote, or any other values.
struct PrefixOrder {
  const std::int32_t* data = nullptr;  // null if there are none to use
  std::int64_t place_stride = 0;       // in elements
  std::int64_t column_stride = 0;

  [[nodiscard]] bool given() const { return data != nullptr; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int request(int place) const { return data[place * place_stride]; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int shared_keys(int place) const {
    return data[place * place_stride + column_stride];
  }
};

// Rows of adjacent elements.
template <class T>
struct OutputRows {
  T* data = nullptr;  // null for an optional output that is left out
  std::int64_t row_stride = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE T* row(int index) const { return data + index * row_stride; }
};

struct TopkParams {
  int k = 0;
  OutputRows<std::int32_t> slots;
  OutputRows<std::int32_t> positions;  // optional
  OutputRows<float> scores;            // optional
  IndexArray offsets;                  // optional, for flat keys

  // A row of at most k keys gets all of them, and is scored only for `scores`.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_unscored_length() const { return scores.data != nullptr ? 0 : k; }
  [[nodiscard]] std::int64_t unscored_width() const { return k; }

  // What `slots` gets for a pick. For flat keys that is its position plus the row's offset, modulo 2^32.
  template <class Params>
  [[nodiscard]] KVSIEVE_HOST_DEVICE int result(const Params& params, int row, int slot, int position) const {
    if (!params.is_flat() || slot < 0) return slot;
    const int offset = offsets.data != nullptr ? offsets.raw(row).low : 0;
    return static_cast<int>(static_cast<std::uint32_t>(position) + static_cast<std::uint32_t>(offset));
  }
};

struct ScoresParams {
  OutputRows<float> scores;
  std::int64_t width = 0;    // at least IndexerParams::max_length
  bool clean = true;         // write -inf to the columns that hold no position of the row
  bool own_columns = false;  // flat keys only: key j goes to column j, and the width is the number of keys

  [[nodiscard]] static int max_unscored_length() { return 0; }
  [[nodiscard]] std::int64_t unscored_width() const { return clean ? width : 0; }

  // The column of a row's position 0.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int first_column(const IndexerParams& params, int row) const {
    return own_columns ? params.start(row) : 0;
  }
  KVSIEVE_HOST_DEVICE static int first_column(const PagedParams& /*params*/, int /*row*/) { return 0; }
};

}  // namespace kvsieve

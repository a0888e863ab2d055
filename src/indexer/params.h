// Checked arguments as the indexer's back ends take them.
#pragma once

#include <cmath>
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
  [[nodiscard]] OutputRows from_row(int first) const { return {data != nullptr ? row(first) : nullptr, row_stride}; }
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

  // For paged keys.
  [[nodiscard]] TopkParams from_row(int first) const {
    return {k, slots.from_row(first), positions.from_row(first), scores.from_row(first), {}};
  }

  // What `slots` gets for a pick. For flat keys that is its position plus the row's offset, modulo 2^32.
  template <class Params>
  [[nodiscard]] KVSIEVE_HOST_DEVICE int result(const Params& params, int row, int slot, int position) const {
    if (!params.is_flat() || slot < 0) return slot;
    const int offset = offsets.data != nullptr ? offsets.raw(row).low : 0;
    return static_cast<int>(static_cast<std::uint32_t>(position) + static_cast<std::uint32_t>(offset));
  }
};

// A row has up to `count` candidate blocks of 1 << shift keys.
struct CandidateBlocks {
  int count = 0;  // 0 if the call has none
  int shift = 0;

  [[nodiscard]] bool given() const { return count > 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int size() const { return 1 << shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int in_row(int length) const { return (length + size() - 1) >> shift; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int max_keys() const { return count << shift; }
};

// index_topk's `candidates`.
struct GivenCandidates : CandidateBlocks {
  IndexLines lines;
};

// Its `out_candidates`. A row's last block is always among them, so only the whole blocks before it are ranked.
struct WantedCandidates : CandidateBlocks {
  OutputRows<std::int32_t> out;

  [[nodiscard]] KVSIEVE_HOST_DEVICE int num_chosen() const { return count - 1; }

  // The blocks whose maxima a row chooses by. It has none if it has no choice.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int num_ranked(int length) const {
    return length > max_keys() && num_chosen() > 0 ? (length - 1) >> shift : 0;
  }

  // Entry i of a row's output, from the `size` blocks that it chose.
  template <class Chosen>
  [[nodiscard]] KVSIEVE_HOST_DEVICE int entry(int i, int length, int size, Chosen chosen) const {
    return i < size ? chosen(i) : i == size ? in_row(length) - 1 : -1;
  }

  // The same for a row that has no choice.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int entry(int i, int length) const {
    return entry(i, length, lesser(in_row(length), count) - 1, [](int block) { return block; });
  }

  // A row whose line is outside the table has no blocks.
  [[nodiscard]] KVSIEVE_HOST_DEVICE static int length_of(const PagedParams& params, int row) {
    const int length = params.length(row);
    if (length == 0 || params.table.table_rows.data == nullptr) return length;
    return params.table.find_line(params.request(row)) >= 0 ? length : 0;
  }
};

// What is kept at the ends of a row. It gets the score +inf. Ties go to the lower position, so other scores of +inf can
// push out only the last ones, which are therefore written over the last picks.
struct KeptEnds {
  int first = 0;
  int last = 0;

  [[nodiscard]] bool given() const { return count() > 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int count() const { return first + last; }

  // Writes that score to the kept keys that a row sees among begin .. end. `scores` starts at `begin`. The caller takes
  // every step-th of them from `index` on.
  KVSIEVE_HOST_DEVICE void mark(const PagedCache& cache, const TableLine& line, int length, int begin, int end,
                                float* scores, int index = 0, int step = 1) const {
    KVSIEVE_ROLLED
    for (; index < count(); index += step) {
      const int position = index < first ? index : length - count() + index;
      if (position < begin || position >= lesser(end, length)) continue;
      if (line.slot(cache, position) >= 0) scores[position - begin] = INFINITY;
    }
  }
};

// What only paged keys have, beside their picks. At most one of them is given.
struct TopkOptions {
  PrefixOrder order;
  GivenCandidates given;
  WantedCandidates wanted;
  KeptEnds keep;

  [[nodiscard]] bool any() const { return order.given() || given.given() || wanted.given() || keep.given(); }
};

// Makes each row a request with a table of its own, whose entries name granules of 1 << shift keys.
inline void use_own_tables(PagedParams& params, OutputRows<std::int32_t> granules, int width, int shift) {
  params.cache.granule_shift = shift;
  params.cache.num_granules = params.cache.num_pages << (params.cache.page_shift - shift);
  params.table = {{{granules.data}, granules.row_stride}, params.num_rows, width, {}};
  params.num_requests = params.num_rows;
  params.q_indptr = {};
}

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

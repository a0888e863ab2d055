// Finds the rows and requests for which a preparation call would give a wrong result. Rows of no request, and negative
// positions and lines, are padding.
#pragma once

#include <cstdint>

#include "base/faults.h"
#include "prepare/keys.h"
#include "prepare/params.h"

namespace kvsieve {

// An index that is 2^31 - 1 if it is larger, and -1 if it is negative.
KVSIEVE_HOST_DEVICE int saturated(RawIndex index) {
  return (index.is_int64 ? index.high : index.low) < 0 ? -1 : index.clamped(INT32_MAX);
}

KVSIEVE_HOST_DEVICE RowRange rows_of(const KeyPaging& batch, int request) {
  return batch.q_indptr.is_given() ? RawRows(batch, request).clamped(batch) : RowRange{request, request + 1};
}

// The only request that may own a row, by one thread.
KVSIEVE_HOST_DEVICE int request_of(const KeyPaging& batch, int row) {
  if (!batch.q_indptr.is_given()) return row;
  int low = 0;
  for (int high = batch.num_requests; high - low > 1;) {
    const int middle = low + (high - low) / 2;
    (saturated(batch.q_indptr[middle].load()) <= row ? low : high) = middle;
  }
  return low;
}

// `tokens_per_key` is 0 for a call that stores no keys.
KVSIEVE_HOST_DEVICE Fault row_fault(const RotationParams& rotation, const KeyPaging& batch, int tokens_per_key, int row,
                                    bool compresses = false) {
  if (batch.num_requests == 0) return {};
  const RawIndex raw_position = rotation.positions[row].load();
  const RawIndex raw_before = rotation.positions[greater(row - 1, 0)].load();
  const int request = request_of(batch, row);
  const RawIndex table_line = batch.table.raw_line(request);
  const RowRange rows = rows_of(batch, request);
  if (row < rows.begin || row >= rows.end) return {};

  const int position = saturated(raw_position);
  if (position >= rotation.num_positions) return {FaultKind::kPositionPastRope, row, position};
  if (tokens_per_key == 0 || saturated(table_line) < 0) return {};
  if ((position + 1) / tokens_per_key > batch.max_length) return {FaultKind::kPositionPastTable, row, position};
  const int before = saturated(raw_before);
  const bool follows = position < 0 ? before < 0 : before >= 0 && before == position - 1;
  return compresses && row > rows.begin && !follows ? Fault(FaultKind::kPositionsNotConsecutive, row, position)
                                                    : Fault();
}

KVSIEVE_HOST_DEVICE Fault row_fault(const PrepareParams& params, PrepareOptions options, int row) {
  const int tokens_per_key = params.has_keys() ? params.tokens_per_key(options) : 0;
  return row_fault(params.rotation, params.keys.batch, tokens_per_key, row, params.keys.compresses());
}

// Which tokens a line of the compressor's state holds. It lies in the line, so that a copy of the line has it too.
struct StateNote {
  int end = 0;     // the position after the last call's; 0 for a line that holds nothing
  int oldest = 0;  // a call's first key may start here or later

  // Ten bits go into each 16, under bits that make them a normal number in every dtype of a state. Zeros are no note.
  static constexpr int kWords = 6;
  static constexpr unsigned kMark = 0x3C00;
  static constexpr unsigned kDigit = 0x3FF;

  KVSIEVE_HOST_DEVICE static StateNote load(const std::uint16_t* words) {
    unsigned numbers[2] = {};
    bool is_marked = true;
    KVSIEVE_UNROLL
    for (int i = 0; i < kWords; ++i) {
      is_marked &= (words[i] & ~kDigit) == kMark;
      numbers[i / 3] |= (words[i] & kDigit) << i % 3 * 10;
    }
    return is_marked ? StateNote{static_cast<int>(numbers[0]), static_cast<int>(numbers[1])} : StateNote{};
  }

  KVSIEVE_HOST_DEVICE void store(std::uint16_t* words) const {
    KVSIEVE_UNROLL
    for (int i = 0; i < kWords; ++i) words[i] = kMark | ((i < 3 ? end : oldest) >> i % 3 * 10 & kDigit);
  }
};

// A request's use of the compressor's state. No other task reads or writes its note.
template <PoolShape kPooling>
class StateUse {
 public:
  KVSIEVE_HOST_DEVICE StateUse(const CompressorInputs& inputs, int request)
      : inputs_(inputs), request_(request), line_(line_of(request)), rows_(rows_of(inputs.batch, request)) {
    const CompressorParams& compressor = inputs.compressor;
    const RawIndex prefix = compressor.prefix_lens[request].load_or(0);
    if (line_ < 0 || rows_.begin >= rows_.end) return;
    const RawIndex first = inputs.rotation.positions[rows_.begin].load();
    const StateNote before = line_ < compressor.num_state_lines ? StateNote::load(note_words()) : StateNote{};
    if (!first.below(inputs.rotation.num_positions)) return;

    start_ = first.low;
    const int first_key = greater(start_, prefix.clamped(kMaxPositions)) & -compressor.pooling_as<kPooling>().ratio;
    const bool is_fresh = start_ == 0 || first_key - kLead >= start_;
    has_tokens_ = is_fresh || (start_ <= before.end && first_key >= before.oldest);
    if (!has_tokens_) return;  // and the line holds nothing from now on
    note_.end = lesser(start_ + (rows_.end - rows_.begin), inputs.rotation.num_positions);
    int oldest = is_fresh ? (start_ > 0 ? start_ + kLead : 0) : before.oldest;
    // Without overlap a request is fresh at the start of every key, and may still go back from there.
    if (kLead == 0 && start_ <= before.end) oldest = lesser(oldest, before.oldest);
    note_.oldest = greater(oldest, note_.end - compressor.short_ring_tokens);
  }

  // The lanes share the search for another request on the line.
  template <class Lanes>
  [[nodiscard]] KVSIEVE_HOST_DEVICE Fault fault(const Lanes& lanes) const {
    if (start_ < 0) return {};
    if (line_ >= inputs_.compressor.num_state_lines) return {FaultKind::kLineOutsideState, rows_.begin, line_};
    // Engines pad with requests that all start at 0 on one spare line.
    if (start_ > 0 && inputs_.compressor.state_rows.is_given()) {
      const int end = lesser(request_ + kSearchedRequests, inputs_.batch.num_requests);
      for (int other = greater(request_ - kSearchedRequests, 0) + static_cast<int>(lanes.index); other < end;
           other += Lanes::kCount) {
        if (line_of(other) == line_ && other != request_ && is_live(other))
          return {FaultKind::kSharedStateLine, rows_.begin, line_};
      }
    }
    return has_tokens_ ? Fault() : Fault(FaultKind::kStateLacksTokens, rows_.begin, start_);
  }

  KVSIEVE_HOST_DEVICE void write_note() const {
    if (start_ >= 0 && line_ < inputs_.compressor.num_state_lines) note_.store(note_words());
  }

 private:
  static constexpr int kLead = kPooling.lead_tokens();
  static constexpr int kSearchedRequests = 1024;  // on each side, which bounds the time

  [[nodiscard]] KVSIEVE_HOST_DEVICE int line_of(int request) const {
    return saturated(raw_line_of(inputs_.compressor.state_rows, request));
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_live(int request) const {
    const RowRange rows = rows_of(inputs_.batch, request);
    return rows.begin < rows.end && saturated(inputs_.rotation.positions[rows.begin].load()) >= 0;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint16_t* note_words() const {
    const CompressorParams& compressor = inputs_.compressor;
    return reinterpret_cast<std::uint16_t*>(compressor.state + std::int64_t{line_} * compressor.state_line_bytes +
                                            compressor.note_offset_bytes);
  }

  const CompressorInputs inputs_;
  int request_;
  int line_;
  RowRange rows_;
  int start_ = -1;  // for padding
  bool has_tokens_ = false;
  StateNote note_;
};

}  // namespace kvsieve

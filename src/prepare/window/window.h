// The checked arguments of window_slots, and its work on one row.
#pragma once

#include <cstdint>

#include "prepare/faults.h"
#include "prepare/keys.h"

namespace kvsieve {

struct WindowParams {
  NearIndices positions;
  KeyPaging batch;
  int window = 0;
  int key_shift = 0;  // log2 of the tokens for each key
  Divisor page_size;
  int num_pages = 0;  // those whose slots all fit an int32
  std::int32_t* slots = nullptr;
  std::int32_t* counts = nullptr;          // optional
  std::uint64_t* fault_address = nullptr;  // on a GPU
};

class RowWindow {
 public:
  // `find_request` is as for RowOwner.
  template <class FindRequest>
  KVSIEVE_HOST_DEVICE RowWindow(const WindowParams& params, int row, const FindRequest& find_request)
      : params_(params), row_(row) {
    if (params.batch.num_requests == 0) return;
    const RawIndex raw_position = params.positions[row].load();
    const RowOwner owner(params.batch, row, find_request);
    line_ = owner.table_line;
    position_ = owner.exists && params.batch.table.has(line_) ? saturated(raw_position) : -1;
    const unsigned length = (static_cast<unsigned>(position_) + 1) >> params.key_shift;
    is_past_table_ = length > static_cast<unsigned>(params.batch.max_length);
    end_ = is_past_table_ ? 0 : static_cast<int>(length);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE Fault fault() const {
    return is_past_table_ ? Fault(FaultKind::kPositionPastTable, row_, position_) : Fault();
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int count() const { return lesser(end_, params_.window); }

  // The key in a column, counted within its request.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int key(int column) const { return end_ - count() + column; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE int slot(int column) const {
    const int own = key(column);
    const RawIndex page = params_.batch.entry(column < count(), line_, own, params_.page_size.quotient(own));
    return page.below(params_.num_pages) ? page.low * params_.page_size + params_.page_size.remainder(own) : -1;
  }

  // One thread's share of the row.
  KVSIEVE_HOST_DEVICE void write(int thread, int num_threads) const {
    if (thread == 0 && params_.counts != nullptr) params_.counts[row_] = count();
    std::int32_t* const slots = params_.slots + std::int64_t{row_} * params_.window;
    for (int column = thread; column < params_.window; column += num_threads) slots[column] = slot(column);
  }

 private:
  const WindowParams& params_;
  int row_;
  RawIndex line_;
  int position_ = -1;
  bool is_past_table_ = false;
  int end_ = 0;  // the keys that the row sees
};

namespace gpu {
// There are rows, and the device is current.
void window_slots(WindowParams params, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

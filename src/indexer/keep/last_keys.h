// The step after index_topk with `keep`: a row's last keys take the place of its last picks. See KeptEnds.
#pragma once

#include "base/portability.h"
#include "indexer/params.h"
#include "kvsieve/context.h"

namespace kvsieve {

struct LastKeys {
  PagedParams indexer;
  TopkParams topk;  // without scores
  int count = 0;

  // A short row has all of its keys, and one with fewer than k picks has pushed none out.
  [[nodiscard]] KVSIEVE_HOST_DEVICE bool may_be_missing(int row, int length) const {
    return length > topk.k && topk.slots.row(row)[topk.k - 1] >= 0;
  }

  // For a key that has so many seen keys after it.
  KVSIEVE_HOST_DEVICE void write(int row, int num_after, int slot, int position) const {
    topk.slots.row(row)[topk.k - 1 - num_after] = slot;
    if (topk.positions.data != nullptr) topk.positions.row(row)[topk.k - 1 - num_after] = position;
  }
};

namespace cpu {
void write_last_keys(const LastKeys& keys, const Context& context);
}  // namespace cpu

namespace gpu {
void write_last_keys(const LastKeys& keys, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

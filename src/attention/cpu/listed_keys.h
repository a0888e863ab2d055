// The keys of sparse attention: those in a row's slots.
#pragma once

#include <limits>

#include "attention/cpu/key_source.h"
#include "attention/sparse_params.h"

namespace kvsieve::cpu {

// Positions count the entries of a row's first list, and go on through its second.
class ListedKeys final : public KeySource {
 public:
  explicit ListedKeys(const SparseParams& params) : params_(params) {}

  [[nodiscard]] int visible(const QueryTile& /*tile*/, int /*row*/) const override {
    return std::numeric_limits<int>::max();
  }

  [[nodiscard]] KeyBlock locate(const QueryTile& tile, int begin, int end) const override {
    const int row = tile.request;
    const int first_count = params_.lists[0].count(row);
    KeyBlock block;
    for (int position = begin; position < end; ++position) {
      const bool is_extra = position >= first_count;
      const SlotList& list = params_.lists[is_extra ? 1 : 0];
      const RawIndex slot = list.slot(row, is_extra ? position - first_count : position);
      const TokenCache& cache = list.cache;
      if (!slot.below(cache.num_slots)) continue;
      const int page = cache.page_size.quotient(slot.low);
      block.add(token_at(cache.values, cache.rest, page, cache.page_size.remainder(slot.low)), cache.format, position,
                true);
    }
    return block;
  }

 private:
  const SparseParams& params_;
};

}  // namespace kvsieve::cpu

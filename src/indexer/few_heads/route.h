// Which pooled and flat calls go to the kernel for few heads, and in what slabs.
#pragma once

#include <optional>

#include "base/portability.h"
#include "cuda/workspace.h"
#include "indexer/ranks/slab.h"

namespace kvsieve::gpu {

inline constexpr int kFewHeads = 4;

// Of a call on keys without scales.
struct FewHeadsShape {
  int num_rows = 0;
  int num_heads = 0;
  int max_length = 0;
  int k = 0;
};

struct FewHeadsRoute {
  RankSlab slab;
  int max_rows = 0;
};

// The workspace of rows that share keys has this much beside what topk needs.
inline int rank_room_bytes(int num_sms) { return max_blocks(num_sms) << 20; }

inline std::optional<FewHeadsRoute> route_few_heads(const FewHeadsShape& shape, int num_sms) {
  // A table so wide that a slab holds fewer rows would take more launches than it saves.
  constexpr int kMinSlabRows = 32;
  const RankSlab slab{.width = round_up(shape.max_length, RankSlab::kAlignment / 4)};
  const int max_rows = slab.rows_in(rank_room_bytes(num_sms));
  if (shape.num_heads > kFewHeads || shape.max_length <= shape.k || max_rows < lesser(shape.num_rows, kMinSlabRows))
    return std::nullopt;
  return FewHeadsRoute{slab, max_rows};
}

// Whether topk gains more than a launch to expand its picks costs. It does on many short rows, and on a few so long
// that several blocks should share each.
inline bool topk_selects_pools(int num_rows, int max_length, int expected_length, int num_sms) {
  return (max_length <= 4096 && num_rows > num_sms) || (expected_length > 65536 && num_rows <= 8);
}

}  // namespace kvsieve::gpu

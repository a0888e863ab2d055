// From the shapes of an attention call and a card to its launches.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "attention/params.h"
#include "cuda/card.h"
#include "cuda/device.h"

namespace kvsieve::gpu {

// A row with more keys keeps its sums in two parts: see earlier_sums.cuh.
inline constexpr int kSpanKeys = 8192;

// Dense rows are split only in batches of up to this many requests.
inline constexpr int kMaxSplitRequests = 2048;

// Of the merge, which has a warp for each partial result.
inline constexpr int kMergeWarps = 16;

// Enough for four rounds of pieces with 64 queries. It also bounds a query's pieces. It never falls, so a workspace for
// the card serves any budget.
inline int max_partials(int num_sms) { return 4 * 64 * lesser(num_sms, 240); }

enum class AttentionKernel : std::uint8_t { kNarrow16, kNarrow32, kWide, kPortable };

// The queries of a work item, and the keys that its pieces are multiples of.
struct ItemTile {
  int queries;
  int keys;

  bool operator==(const ItemTile&) const = default;
};

constexpr ItemTile tile_of(AttentionKernel kernel) {
  return std::array<ItemTile, 4>{{{16, 64}, {32, 64}, {64, 64}, {32, 32}}}[static_cast<int>(kernel)];
}

struct AttentionShape {
  int num_rows = 0;  // at least 1
  int num_heads = 0;
  int max_length = 0;               // for sparse attention, the width of both lists
  std::optional<int> num_requests;  // with a q_indptr
  bool is_packed = false;           // the cache has no 16-bit values
  bool batch_invariant = false;
  bool workspace_is_clean = false;

  [[nodiscard]] int queries() const { return num_rows * num_heads; }
  [[nodiscard]] int requests() const { return num_requests.value_or(num_rows); }
};

// An attention kernel, and what comes before and after it.
struct AttentionStep {
  AttentionKernel kernel = AttentionKernel::kPortable;
  int blocks = 0;
  int items = 0;          // dense: at most so many
  int pieces = 1;         // sparse: of each row
  int partials = 0;       // that the workspace has room for
  int merge_blocks = 0;   // 0 if no row may be split
  QueryRange takes = {};  // dense
  bool clears = false;    // dense: blocks take items by ticket, and the counters must be cleared first
};

struct DenseRoute {
  AttentionStep first;
  std::optional<AttentionStep> second = std::nullopt;  // if both kernels run, and one of them finds nothing to do
};

DenseRoute route_dense(const AttentionShape& shape, Backend backend, const Card& card);
AttentionStep route_sparse(const AttentionShape& shape, Backend backend, const Card& card);

}  // namespace kvsieve::gpu

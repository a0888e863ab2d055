// From the shapes of an attention call and a card to its launches.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <type_traits>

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

// A group of rows fills a tile of so many queries, and gives each row whole octets of it.
inline constexpr int kUnionQueries = 64;
// A warp of union_kernel takes so many slots of one list, and a block has at most so many warps.
inline constexpr int kUnionWarpSlots = 512;
inline constexpr int kMaxUnionWarps = 32;
inline constexpr int kMaxVotes = 64;  // one for each group that is sampled

// Of a cluster. More than eight need most of a GPC.
inline constexpr int kMaxClusteredBlocks = 16;

// What the kernels that widen tokens to bfloat16 take for their format.
struct WidenedKeys : HalfToken {};

template <class Format>
inline constexpr bool kWidens = std::is_same_v<Format, WidenedKeys>;

// The tokens that Hopper's narrow, wide and clustered kernels are tiled for. The sliced kernel takes widened ones, and
// the portable kernel the others.
template <class Format>
concept HopperToken = Format::kLatentValues == 512 && Format::kPlainValues == 64 && !kWidens<Format>;

// `backend` is a GPU's.
inline Backend route_format(Backend backend, TokenFormat format) {
  return TokenFormats::is(format, []<class Format>(Format) { return HopperToken<Format> || WidenedToken<Format>; })
             ? backend
             : Backend::kPortable;
}

enum class AttentionKernel : std::uint8_t {
  kNarrow16,
  kNarrow32,
  kNarrow64,  // for packed tokens alone,
  kWide,      // and for 16-bit ones
  kClustered8,
  kClustered16,
  kSliced8,  // these three for widened tokens alone
  kSliced16,
  kSliced32,
  kPortable
};

// The queries of a work item, and the keys that its pieces are multiples of.
struct ItemTile {
  int queries;
  int keys;

  bool operator==(const ItemTile&) const = default;
};

constexpr ItemTile tile_of(AttentionKernel kernel) {
  return std::array<ItemTile, 10>{{{16, 64},
                                   {32, 64},
                                   {64, 64},
                                   {64, 64},
                                   {8, 64},
                                   {16, 64},
                                   {8, 32},
                                   {16, 32},
                                   {32, 32},
                                   {32, 32}}}[static_cast<int>(kernel)];
}

constexpr bool is_clustered(AttentionKernel kernel) {
  return kernel == AttentionKernel::kClustered8 || kernel == AttentionKernel::kClustered16;
}

constexpr bool is_sliced(AttentionKernel kernel) {
  return kernel >= AttentionKernel::kSliced8 && kernel <= AttentionKernel::kSliced32;
}

// With more heads the sliced kernel has no room to join pieces.
inline constexpr int kMostJoinedHeads = 16;

struct AttentionShape {
  int num_rows = 0;  // at least 1
  int num_heads = 0;
  int max_length = 0;               // for sparse attention, the width of both lists
  int extra_length = 0;             // and that of the second
  std::int64_t num_slots = 0;       // sparse: of both caches
  std::optional<int> num_requests;  // with a q_indptr
  bool is_packed = false;           // a tile holds FP8 values: the tokens are packed, and not widened
  bool is_widened = false;
  bool batch_invariant = false;
  bool workspace_is_clean = false;

  [[nodiscard]] int queries() const { return num_rows * num_heads; }
  [[nodiscard]] int requests() const { return num_requests.value_or(num_rows); }
};

inline constexpr int kFewQueries = tile_of(AttentionKernel::kNarrow16).queries;
inline constexpr int kMostNarrowQueries = tile_of(AttentionKernel::kNarrow32).queries;  // on 16-bit keys

// For more than those.
inline AttentionKernel many_queries_kernel(const AttentionShape& shape) {
  return shape.is_packed ? AttentionKernel::kNarrow64 : AttentionKernel::kWide;
}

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

inline void add_merge(AttentionStep& step, int partials, const Card& card) {
  const bool has_many = card.is_whole() && partials > card.sms * kMergeWarps;
  step.partials = partials;
  step.merge_blocks = lesser(partials, (has_many ? 2 : 1) * card.sms);
}

struct DenseRoute {
  AttentionStep first;
  std::optional<AttentionStep> second = std::nullopt;  // if both kernels run, and one of them finds nothing to do
};

// The launch that makes the unions, and the attention over them.
struct UnionStep {
  int group_rows = 0;
  int groups = 0;
  int sampled_groups = 0;
  int blocks = 0;
  int warps = 0;         // of a block
  int table_slots = 0;   // of a block's hash table
  int cost_percent = 0;  // of a tile of a union, against one of a single row
  AttentionStep attention = {};
};

// The launches that unpack tokens, and the attention over those.
struct UnpackingStep {
  int blocks = 0;
  int most_runs = 0;  // with more, nothing is unpacked
  AttentionStep attention = {};
};

// If there is a second way, both are launched and one finds nothing to do. The merge in `by_row` then serves both.
struct SparseRoute {
  int rows = 0;
  AttentionStep by_row = {};
  std::optional<UnionStep> by_union = std::nullopt;
  std::optional<UnpackingStep> by_unpacking = std::nullopt;
};

DenseRoute route_dense(const AttentionShape& shape, Backend backend, const Card& card);

// A sparse call is cut into slabs of rows. This routes the first.
SparseRoute route_sparse(AttentionShape shape, Backend backend, const Card& card, const CountClusters& count_clusters);

// Calls visit(first_row, route) for each slab.
template <class Visit>
void for_sparse_slabs(AttentionShape shape, Backend backend, const Card& card, const CountClusters& count_clusters,
                      Visit visit) {
  for (int first_row = 0; shape.num_rows > 0;) {
    const SparseRoute route = route_sparse(shape, backend, card, count_clusters);
    visit(first_row, route);
    first_row += route.rows;
    shape.num_rows -= route.rows;
  }
}

// For the current device. Only in builds with CUDA.
int resident_attention_clusters(int blocks);

}  // namespace kvsieve::gpu

// The scores of many rows of few heads, with mma.sync.
//
// A group's queries lie in shared memory. Each warp takes a step of keys straight into registers, as the product's
// rows, and passes over the queries four rows at a time. The columns are so arranged that a lane gets all the heads of
// one row for neighbouring keys.
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/card.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/few_heads/ranks.h"
#include "indexer/gpu/weights.cuh"
#include "indexer/portable/unscaled_products.cuh"
#include "indexer/ranks/row_groups.cuh"

namespace kvsieve::gpu {
namespace {

using portable::kRunBytes;

// Four rows.
template <int kDim>
struct RowQuad {
  uint4 heads[kDim / 32][2][Warp::kThreads];  // for two steps of a product each: heads 0 and 1, then 2 and 3
  float4 weights[4];
  struct alignas(8) {
    int length;
    float least;  // of its ranks: 0 if it gets all the keys that it sees, and otherwise -inf
  } rows[4];
};

template <int kDim>
struct Costs {
  static constexpr int kLaneKeys = 512 / kDim;  // they take half of its registers
  static constexpr int kStepKeys = 8 * kLaneKeys;
  static constexpr int kMaxRows = 8192 / kDim;
  static constexpr int kStart = 96;  // in the time of a step's products with a quad

  __device__ static int step_shift() { return kDim == 128 ? 5 : 4; }
  __device__ static int max_rows() { return kMaxRows; }
  __device__ static int of_step(int num_rows) { return 6 + ceil_div(num_rows, 4); }
};

template <int kDim>
struct Storage {
  RowQuad<kDim> quads[Costs<kDim>::kMaxRows / 4];
  RowGroupsStorage groups;
};

__device__ RowKeys keys_of(const FewHeadRanks& ranks, int row) {
  const IndexerParams& params = ranks.indexer;
  if (params.is_flat()) return {params.length(row), params.start(row)};
  const RowKeys tokens = paged_keys_of(params, row, ranks.max_tokens);
  return {ranks.pool_size.quotient(tokens.length), tokens.line};
}

// By the team.
template <bool kIsBfloat16, int kDim>
__device__ void load_queries(RowQuad<kDim>* quads, const FewHeadRanks& ranks, const GroupPart& group) {
  constexpr int kRuns = (kIsBfloat16 ? 2 * kDim : kDim) / kRunBytes;
  constexpr int kPairs = kIsBfloat16 ? 1 : 2;
  const IndexerParams& params = ranks.indexer;
  const int row_in_quad = Warp::lane() / 8;
#pragma unroll 1
  for (int octet = Warp::index(); octet / 2 * 4 < group.num_rows; octet += Team::kWarps) {
    RowQuad<kDim>& quad = quads[octet / 2];
    const int row = group.first_row + lesser(octet / 2 * 4 + row_in_quad, group.num_rows - 1);
    const int head = octet % 2 * 2 + Warp::lane() / 4 % 2;
    uint4 runs[kRuns];
#pragma unroll
    for (int run = 0; run < kRuns; ++run)
      runs[run] = portable::load_run(head < params.num_heads ? params.query(row, head) : nullptr, run * kRunBytes);
    const float weight = load_weight(params, row, head);
    const int length = octet / 2 * 4 + row_in_quad < group.num_rows ? keys_of(ranks, row).length : 0;
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i)
      quad.heads[i][octet % 2][Warp::lane()] = portable::step_pair<kIsBfloat16>(runs[i / kPairs], i % kPairs);
    if (Warp::lane() % 4 == 0) reinterpret_cast<float*>(&quad.weights[row_in_quad])[head] = weight;
    if (Warp::lane() % 4 == 0 && head == 0) quad.rows[row_in_quad] = {length, length <= ranks.k ? 0.0F : -INFINITY};
  }
}

// A warp's keys. Each four lanes hold kKeys neighbouring ones.
template <bool kIsBfloat16, int kDim>
class StepKeys {
 public:
  static constexpr int kKeys = Costs<kDim>::kLaneKeys;

  // Lane l looks up this one.
  __device__ static int own_key() { return Warp::lane() / 4 * kKeys + Warp::lane() % kKeys; }

  // An unseen key reads slot 0.
  __device__ StepKeys(const IndexerParams& params, int own_slot) {
    constexpr int kPairs = kIsBfloat16 ? 1 : 2;
    uint4 runs[kKeys][kDim / 32 / kPairs];
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const int slot = __shfl_sync(Warp::kAll, own_slot, key, 4);
      most_[key] = slot >= 0 ? INFINITY : -INFINITY;
      const auto* values = reinterpret_cast<const uint4*>(params.unscaled.values(params.cache, greater(slot, 0)));
#pragma unroll
      for (int run = 0; run < kDim / 32 / kPairs; ++run) runs[key][run] = __ldcg(values + 4 * run + Warp::lane() % 4);
    }
#pragma unroll
    for (int i = 0; i < kKeys * kDim / 32; ++i) {
      uint4& pair = pairs_[i % kKeys][i / kKeys];
      pair = portable::step_pair<kIsBfloat16>(runs[i % kKeys][i / kKeys / kPairs], i / kKeys % kPairs);
      // A product wants other registers side by side than a load. The compiler would move them for each product,
      // unless an instruction here has a result to place.
      const std::uint32_t mask = ~(__float_as_int(most_[i % kKeys]) >> 31);
      if (kIsBfloat16) pair = {pair.x & mask, pair.y & mask, pair.z & mask, pair.w & mask};
    }
  }

  // For row lane % 4 of the quad, at `target`, which is that of the first of these keys.
  __device__ void write_ranks(const RowQuad<kDim>& quad, int position, float* target) const {
    float dots[kKeys / 2][2][4] = {};
#pragma unroll
    for (int i = 0; i < kDim / 32; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4 heads = quad.heads[i][half][Warp::lane()];
#pragma unroll
        for (int t = 0; t < kKeys / 2; ++t)
          portable::add_step_pair<kIsBfloat16>(dots[t][half], pairs_[2 * t][i], pairs_[2 * t + 1][i], heads);
      }
    }
    const float4 weights = quad.weights[Warp::lane() % 4];
    const auto row = quad.rows[Warp::lane() % 4];
    struct alignas(4 * kKeys) {
      float values[kKeys];
    } ranks;
#pragma unroll
    for (int key = 0; key < kKeys; ++key) {
      const auto two_heads = [&](int half, float even, float odd) {
        const float* own = dots[key / 2][half] + key % 2 * 2;
        return portable::add_head<kIsBfloat16>(portable::add_head<kIsBfloat16>(0.0F, own[0], even), own[1], odd);
      };
      const float score = two_heads(0, weights.x, weights.y) + two_heads(1, weights.z, weights.w);
      ranks.values[key] = fminf(fmaxf(score, row.least), most_[key]);
    }
    if (position < row.length) *reinterpret_cast<decltype(ranks)*>(target) = ranks;
  }

 private:
  uint4 pairs_[kKeys][kDim / 32];
  float most_[kKeys];  // of its ranks: -inf if it is unseen
};

template <bool kIsBfloat16, int kDim>
__global__ void __launch_bounds__(Team::kThreads, 1) few_heads_kernel(const __grid_constant__ FewHeadRanks ranks) {
  using Keys = StepKeys<kIsBfloat16, kDim>;
  constexpr int kStepKeys = Costs<kDim>::kStepKeys;
  auto& storage = dynamic_shared<Storage<kDim>>();
  const IndexerParams& params = ranks.indexer;
  const RankSlab& slab = ranks.slab;
  wait_for_earlier_kernels(ranks);

  RowGroups<Team::kThreads, Costs<kDim>> groups(storage.groups, slab, {});
  groups.plan([&](int row, bool is_own) {
    const RowKeys keys = keys_of(ranks, row);
    if (is_own) slab.lengths[slab.list_of(row)] = keys.length;
    return keys;
  });

  GroupPart group;
  while (groups.next(group)) {
    const TableLine line = params.is_flat() ? TableLine{{}, group.keys.line} : TableLine{params.table[group.keys.line]};
    const int end = lesser(group.end * kStepKeys, group.keys.length);
    const auto page_at = [&](int first) {
      return first + Keys::own_key() < end ? line.page(params.cache, first + Keys::own_key()) : no_page();
    };
    int first = (group.begin + Warp::uniform_index()) * kStepKeys;
    RawIndex page = page_at(first);
    Team::sync();  // the last group's queries are read
    load_queries<kIsBfloat16>(storage.quads, ranks, group);
    Team::sync();  // this one's are written
#pragma unroll 1
    for (; Warp::uniform(first < end) != 0; first += Team::kWarps * kStepKeys) {
      const Keys keys(params, slot_on(page, params.cache, first + Keys::own_key()));
      page = page_at(first + Team::kWarps * kStepKeys);
      const int position = first + Warp::lane() / 4 * Keys::kKeys;
      float* target = slab.ranks_of(slab.list_of(group.first_row) + Warp::lane() % 4) + position;
#pragma unroll 1
      for (int quad = 0; 4 * quad < group.num_rows; ++quad, target += 4 * slab.width)
        keys.write_ranks(storage.quads[quad], position, target);
    }
  }
}

}  // namespace

void write_ranks(const FewHeadRanks& ranks, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  portable::with_unscaled_keys(ranks.indexer.unscaled, [&]<bool kIsBfloat16, int kDim> {
    constexpr std::size_t kBytes = sizeof(Storage<kDim>);
    static_assert(kBytes <= 99 * 1024);
    launch_dependent<few_heads_kernel<kIsBfloat16, kDim>, kBytes>(
        device, {Card(device, context.max_sms).sms, Team::kThreads, kBytes}, context.stream, ranks);
  });
}

}  // namespace kvsieve::gpu

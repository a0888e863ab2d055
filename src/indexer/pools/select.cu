// Picks each row's pools from its ranks, and writes their tokens.
#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/pools/rows.h"
#include "kvsieve/limits.h"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {
namespace {

// Two blocks fit an SM, and leave it enough L1 for their loads.
constexpr std::size_t kSharedBytes = 99 * 1024;
constexpr std::size_t kSmallBytes = 81 * 1024;

// So many of a row are asked for along with its length.
constexpr int kEarlyRanks = 4096;
constexpr int kLineRanks = ptx::kLineBytes / sizeof(float);

struct SelectParams {
  PooledRows rows;
  RankSlab slab;
  int list_capacity;
};

// The list follows this.
struct alignas(16) Storage {
  SelectStorage select;
};

// A block for each row.
__global__ void __launch_bounds__(Team::kThreads, 2) select_pools_kernel(const __grid_constant__ SelectParams params) {
  auto& storage = dynamic_shared<Storage>();
  storage.select.init();
  wait_for_earlier_kernels(params);

  const int index = static_cast<int>(blockIdx.x);
  const int row = params.slab.rows.begin + index;
  const float* ranks = params.slab.ranks_of(index);
  if (const int i = Team::thread() * kLineRanks; i < lesser(params.slab.width, kEarlyRanks))
    ptx::prefetch_to_l1(ranks + i);
  const PooledRows::Tokens tokens = params.rows.tokens_of(row);
  const CandidateList list(storage.select, &storage + 1, params.list_capacity);
  const int size = params.rows.pool_size.quotient(tokens.count);
  const int count =
      size > 0 ? StreamSelect<float, true>::pick(list, params.rows.k, {.scores = ranks, .size = size}).count : 0;
  params.rows.expand(
      row, tokens, [&](int pick) { return list.entries().tags[list.picks()[pick]]; }, count, Team::thread(),
      Team::kThreads);
}

}  // namespace

void select_pools(const PooledRows& rows, const RankSlab& slab, const Context& context) {
  static_assert(CandidateList::capacity_in(kSharedBytes - sizeof(Storage), kMaxK) >= min_stream_capacity(kMaxK));
  const std::size_t bytes = rows.k > kMaxK / 2 ? kSharedBytes : kSmallBytes;
  launch_dependent<select_pools_kernel, kSharedBytes>(
      current_device_facts(), {slab.num_rows(), Team::kThreads, bytes}, context.stream,
      SelectParams{rows, slab, CandidateList::capacity_in(bytes - sizeof(Storage), rows.k)});
}

}  // namespace kvsieve::gpu

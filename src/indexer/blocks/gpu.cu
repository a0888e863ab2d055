// Block maxima on sm_80 and later. One kernel lists the groups of rows, and in the next each block of threads takes an
// equal share of their cost.
#include <bit>
#include <cstdint>

#include "cuda/card.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/blocks/maxima.h"
#include "indexer/blocks/warp_scorer.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kScoringWarps = 8;

// A warp's queries take half of its registers.
KVSIEVE_HOST_DEVICE constexpr int warp_queries(int dim) { return 8192 / dim; }

// How many warps share a group's queries. The rest of them share its blocks.
__device__ int warps_for(const BlockMaxima& maxima, int num_rows) {
  const int tiles = ceil_div(num_rows * maxima.indexer.num_heads, warp_queries(maxima.format.dim));
  return tiles <= 2 ? tiles : tiles <= 4 ? 4 : kScoringWarps;
}

// Of one block: its reads, and its products.
__device__ int cost_for(const BlockMaxima& maxima, int num_rows) { return 2 + warps_for(maxima, num_rows); }

// One block. A group ends with its request, or at a multiple of `max_rows`, which divides the team.
__global__ void __launch_bounds__(Team::kThreads)
    list_groups_kernel(const __grid_constant__ BlockMaxima maxima, int max_rows) {
  __shared__ Team::ScanStorage scans[2];
  __shared__ int requests[Team::kThreads];
  __shared__ RowGroup groups[Team::kThreads];
  wait_for_earlier_kernels(maxima);

  const int thread = Team::thread();
  RowGroup all{};
#pragma unroll 1
  for (int first = 0; first < maxima.rows.end - maxima.rows.begin; first += Team::kThreads) {
    const bool is_row = first + thread < maxima.rows.end - maxima.rows.begin;
    const int row = maxima.rows.begin + (is_row ? first + thread : 0);
    const int blocks = is_row ? maxima.write_lengths(row) : 0;
    const int request = requests[thread] = blocks > 0 ? maxima.indexer.request(row) : -1;
    groups[thread] = {};
    Team::sync();

    const bool starts = blocks > 0 && (thread % max_rows == 0 || requests[thread - 1] != request);
    const Team::Scan starters = Team::exclusive_sum(scans[0], starts);
    if (blocks > 0) {
      RowGroup& group = groups[starters.before + starts - 1];
      if (starts) group.first_row = row;
      atomicAdd(&group.num_rows, 1);
      atomicMax(&group.num_blocks, blocks);
    }
    Team::sync();

    RowGroup group = groups[thread];
    const Team::Scan costs = Team::exclusive_sum(scans[1], group.num_blocks * cost_for(maxima, group.num_rows));
    group.cost_before = all.cost_before + costs.before;
    if (thread < starters.total) maxima.groups[1 + all.num_rows + thread] = group;
    all.num_rows += starters.total;
    all.cost_before += costs.total;
  }
  if (thread == 0) maxima.groups[0] = all;
}

// By a whole warp: the last of `count` groups that starts at or before `cost`.
__device__ int find_group(const RowGroup* groups, int count, int cost) {
  int first = 0;
  while (count > 1) {
    const int step = ceil_div(count, Warp::kThreads);
    const int offset = Warp::lane() * step;
    const bool has_started = offset < count && groups[first + offset].cost_before <= cost;
    const int skipped = (__popc(__ballot_sync(Warp::kAll, has_started)) - 1) * step;
    first += skipped;
    count = lesser(step, count - skipped);
  }
  return first;
}

// A block of keys belongs to the share in which its cost starts. Warps never wait for each other.
template <bool kIsBfloat16, int kDim>
__global__ void __launch_bounds__(kScoringWarps* Warp::kThreads, 1)
    block_maxima_kernel(const __grid_constant__ BlockMaxima maxima) {
  constexpr int kQueries = warp_queries(kDim);
  wait_for_earlier_kernels(maxima);

  const RowGroup all = maxima.groups[0];
  const RowGroup* groups = maxima.groups + 1;
  const int share = ceil_div(all.cost_before, static_cast<int>(gridDim.x));
  const int begin = static_cast<int>(blockIdx.x) * share;
  if (begin >= all.cost_before) return;

#pragma unroll 1
  for (int index = find_group(groups, all.num_rows, begin); index < all.num_rows; ++index) {
    const RowGroup group = groups[index];
    if (group.cost_before >= begin + share) return;
    const int cost = cost_for(maxima, group.num_rows);
    const int first_block = ceil_div(greater(begin - group.cost_before, 0), cost);
    const int blocks = lesser(ceil_div(begin + share - group.cost_before, cost), group.num_blocks) - first_block;

    // The parts turn with the group, so that groups of few blocks keep all warps busy.
    const int warps = warps_for(maxima, group.num_rows);
    const int parts = kScoringWarps / warps;
    const int part = (Warp::uniform_index() / warps + index) % parts;
    const int from = first_block + blocks * part / parts;
    const int to = first_block + blocks * (part + 1) / parts;
    const int first = Warp::uniform_index() % warps * kQueries;
    const int queries = group.num_rows * maxima.indexer.num_heads - first;
    if (from >= to || queries <= 0) continue;
    if (queries <= kTileQueries) {
      WarpScorer<kIsBfloat16, kDim, 1>(maxima, group, first).write(from, to);
    } else {
      WarpScorer<kIsBfloat16, kDim, kQueries / kTileQueries>(maxima, group, first).write(from, to);
    }
  }
}

template <int kDim>
void launch(const BlockMaxima& maxima, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const auto fitting = static_cast<unsigned>(kScoringWarps * warp_queries(kDim) / maxima.indexer.num_heads);
  launch_dependent<list_groups_kernel>(device, {1, Team::kThreads}, context.stream, maxima,
                                       static_cast<int>(std::bit_floor(fitting)));
  const LaunchShape shape{Card(device, context.max_sms).sms, kScoringWarps * Warp::kThreads};
  if (maxima.format.is_bfloat16) {
    launch_dependent<block_maxima_kernel<true, kDim>>(device, shape, context.stream, maxima);
  } else {
    launch_dependent<block_maxima_kernel<false, kDim>>(device, shape, context.stream, maxima);
  }
}

}  // namespace

void write_maxima(const BlockMaxima& maxima, const Context& context) {
  (maxima.format.dim == 128 ? launch<128> : launch<256>)(maxima, context);
}

}  // namespace kvsieve::gpu

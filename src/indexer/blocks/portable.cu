// Block maxima on sm_80 and later.
#include <bit>

#include "cuda/card.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/blocks/maxima.h"
#include "indexer/blocks/queries.cuh"
#include "indexer/blocks/warp_scorer.cuh"
#include "indexer/ranks/row_groups.cuh"

namespace kvsieve::portable {
namespace {

constexpr int kWarps = 8;
constexpr int kThreads = kWarps * Warp::kThreads;

// A step is a block of keys.
template <int kDim>
struct Costs {
  static constexpr int kWarpQueries = 8192 / kDim;  // they take half of its registers
  static constexpr int kStart = 0;

  const BlockMaxima& maxima;

  __device__ int step_shift() const { return maxima.picks.shift; }
  __device__ int max_rows() const { return kWarps * kWarpQueries >> (32 - __clz(maxima.indexer.num_heads - 1)); }

  // Its reads, and its products.
  __device__ int of_step(int num_rows) const { return 2 + warps_for(num_rows); }

  // How many warps share a group's queries. The rest of them share its blocks.
  __device__ int warps_for(int num_rows) const {
    const int tiles = ceil_div(num_rows * maxima.indexer.num_heads, int{kWarpQueries});
    return tiles <= 2 ? tiles : tiles <= 4 ? 4 : kWarps;
  }
};

// Once they have the plan, warps never wait for each other.
template <bool kIsBfloat16, int kDim>
__global__ void __launch_bounds__(kThreads, 1) block_maxima_kernel(const __grid_constant__ BlockMaxima maxima) {
  constexpr int kQueries = Costs<kDim>::kWarpQueries;
  __shared__ gpu::RowGroupsStorage storage;
  gpu::wait_for_earlier_kernels(maxima);

  const Costs<kDim> costs{maxima};
  gpu::RowGroups<kThreads, Costs<kDim>> groups(storage, maxima.slab, costs);
  groups.plan([&](int row, bool is_own) { return gpu::describe_row(maxima, row, is_own); });

  gpu::GroupPart group;
#pragma unroll 1
  for (int turn = 0; groups.next(group); ++turn) {
    // The parts turn with the group, so that groups of few blocks keep all warps busy.
    const int warps = costs.warps_for(group.num_rows);
    const int parts = kWarps / warps;
    const int part = (Warp::uniform_index() / warps + turn) % parts;
    const int from = group.begin + (group.end - group.begin) * part / parts;
    const int to = group.begin + (group.end - group.begin) * (part + 1) / parts;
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

}  // namespace

void write_maxima(const BlockMaxima& maxima, const Context& context) {
  const gpu::DeviceFacts& device = gpu::current_device_facts();
  with_unscaled_keys(maxima.format, [&]<bool kIsBfloat16, int kDim> {
    gpu::launch_dependent<block_maxima_kernel<kIsBfloat16, kDim>>(
        device, {gpu::Card(device, context.max_sms).sms, kThreads}, context.stream, maxima);
  });
}

}  // namespace kvsieve::portable

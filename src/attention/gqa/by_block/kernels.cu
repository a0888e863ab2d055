// A prompt's attention over blocks, on Hopper. Row by row, each would read its blocks from L2 for its few heads alone.
// Here a block is read once for many of the rows that pick it, which leaves a result for each pick to be merged.
#include <algorithm>

#include "attention/gqa/by_block/attender.cuh"
#include "attention/gqa/by_block/launch.h"
#include "attention/gqa/by_block/lists.cuh"
#include "attention/gqa/by_block/merge.cuh"
#include "cuda/counters.h"
#include "cuda/launch.cuh"

namespace kvsieve::gpu::by_block {
namespace {

__global__ void __launch_bounds__(Team::kThreads, 1) list_readers_kernel(const __grid_constant__ Launch params) {
  __shared__ Lister::Storage storage;
  wait_for_earlier_kernels(params);
  const int index = static_cast<int>(blockIdx.x);
  Lister(storage, params, index % params.num_key_heads).list_stripe(index / params.num_key_heads);
}

template <class Half>
__global__ void __launch_bounds__(kThreads, 2) by_block_kernel(const __grid_constant__ Launch params) {
  wait_for_earlier_kernels(params);
  Attender<Half>(dynamic_shared<typename Attender<Half>::Storage>(), params).run();
}

template <class Half>
__global__ void __launch_bounds__(kThreads, 2) merge_picks_kernel(const __grid_constant__ Launch params) {
  constexpr int kBlockQueries = kThreads / Scratch::kChunks;
  wait_for_earlier_kernels(params);
  if (blockIdx.x == 0 && threadIdx.x == 0) params.scratch.counters[params.key_head] = {};
  // A warp's second half may repeat the first.
  const int queries = params.slab_rows * params.heads_per_key;
#pragma unroll 1
  for (int first = blockIdx.x * kBlockQueries + Warp::uniform_index() * 2; first < queries;
       first += gridDim.x * kBlockQueries)
    merge_picks<Half>(params, lesser(first + Warp::lane() / Scratch::kChunks, queries - 1));
}

}  // namespace

void attend(const DeviceFacts& device, const GqaParams& params, const Step& step, const Context& context) {
  if (step.clears) clear_counters(device, context);
  Launch slab{params, Scratch::at(context.workspace, step.slab_rows * params.width, params.num_key_heads,
                                  params.heads_per_key)};
  slab.row_picks = params.width;
  slab.pick_queries = params.heads_per_key;
  slab.item_readers = step.item_queries / params.heads_per_key;
  for (; slab.first_row < params.num_rows; slab.first_row += step.slab_rows) {
    slab.slab_rows = std::min(step.slab_rows, params.num_rows - slab.first_row);
    launch_dependent<list_readers_kernel>(
        device, {ceil_div(slab.slab_rows, kStripeRows) * params.num_key_heads, Team::kThreads}, context.stream, slab);
    for (slab.key_head = 0; slab.key_head < params.num_key_heads; ++slab.key_head) {
      with_half(params, [&]<class Half>(Half) {
        constexpr std::size_t kBytes = sizeof(typename Attender<Half>::Storage);
        launch_dependent<by_block_kernel<Half>, kBytes>(device, {step.blocks, kThreads, kBytes}, context.stream, slab);
        launch_dependent<merge_picks_kernel<Half>>(device, {step.blocks, kThreads}, context.stream, slab);
      });
    }
  }
}

}  // namespace kvsieve::gpu::by_block

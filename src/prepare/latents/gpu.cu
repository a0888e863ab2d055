// prepare_latents on sm_80 and later. The first blocks look for faults, the next take the compressor's tasks, and in
// the others a warp takes a row.
#include "cuda/launch.cuh"
#include "prepare/compressor_gpu.cuh"
#include "prepare/latents/latent.h"

namespace kvsieve::gpu {
namespace {

template <int kRatio>
using BlockOf = CompressorBlock<latent_pooling(kRatio)>;

template <DType kType, int kRatio>
__device__ __forceinline__ void compress_block(const LatentParams& params, int block) {
  using Block = BlockOf<kRatio>;
  __shared__ float pooled[kLatentDim];
  const int warp = warp_index();
  if (warp < Block::kPoolingWarps) {
    return with_task<latent_pooling(kRatio)>(params.batch, block, [&]<TaskKind kKind>(int index) {
      Block::template pool<kType, kKind>(params.compressor_inputs(), index, warp, pooled);
    });
  }

  wait_for_earlier_kernels();
  PooledKey key;
  with_task<latent_pooling(kRatio)>(params.batch, block, [&]<TaskKind kKind>(int index) {
    CompressorTask<kType, latent_pooling(kRatio), kKind> task(params.compressor_inputs(), index);
    task.locate([&](int row) { return find_request(params.batch, row); });
    key = task.key();
  });
  const WholeWarp lanes;
  const LatentWriter<WholeWarp> writer(lanes, params, key);
  Block::hand_over();
  if (key.exists) writer.write<DType::kFloat32>(pooled);
}

// Where each kind of block ends.
struct BlockEnds {
  int checking;
  int tasks;
};

// Without a count of blocks the compiler spills. Keys of two tokens are many and short, so more must fit an SM.
template <DType kType, int kRatio>
__global__ void __launch_bounds__(BlockOf<kRatio>::kThreads, kRatio == 2 ? 6 : 1)
    prepare_latents_kernel(const __grid_constant__ LatentParams params, const BlockEnds ends) {
  touch_parameters(params);
  const int block = static_cast<int>(blockIdx.x);
  if (block < ends.checking) {
    const auto fault_of = [&](int row) { return params.fault(row); };
    return BlockOf<kRatio>::check(params.compressor_inputs(), block, fault_of, params.fault_address);
  }
  if constexpr (kRatio > 1) {
    if (block < ends.tasks) return compress_block<kType, kRatio>(params, block - ends.checking);
  }
  const int row = (block - ends.tasks) * BlockOf<kRatio>::kWarps + warp_index();
  wait_for_earlier_kernels();
  if (row >= params.batch.num_rows) return;
  prepare_latent_row<kType, kRatio>(WholeWarp(), params, row, [&](int own) { return find_request(params.batch, own); });
}

template <DType kType, int kRatio>
void launch(const LatentParams& params, void* stream) {
  using Block = BlockOf<kRatio>;
  const int checking = Block::num_checking_blocks(params.batch, kRatio > 1);
  const BlockEnds ends{
      checking, checking + (kRatio > 1 ? num_compressor_tasks<latent_pooling(kRatio)>(params.compressor_inputs()) : 0)};
  const int rows = kRatio == 1 || params.out != nullptr ? params.batch.num_rows : 0;
  const LaunchShape shape{ends.tasks + ceil_div(rows, Block::kWarps), Block::kThreads};
  launch_dependent<prepare_latents_kernel<kType, kRatio>>(current_device_facts(), shape, stream, params, ends);
}

}  // namespace

void prepare_latents(LatentParams params, const Context& context) {
  params.fault_address = fault_address();
  with_float_type(params.dtype, [&]<DType kType>() {
    with_latent_ratio(params.ratio, [&]<int kRatio>() { launch<kType, kRatio>(params, context.stream); });
  });
}

}  // namespace kvsieve::gpu

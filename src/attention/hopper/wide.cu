// The wide attention kernel: wgmma on 64 queries and 64 keys at a time.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attention/gpu/run.cuh"
#include "attention/hopper/kernels.h"
#include "attention/hopper/key_runs.cuh"
#include "attention/hopper/storage.cuh"
#include "attention/hopper/summer.cuh"
#include "attention/hopper/weigher.cuh"

namespace kvsieve::hopper {
namespace {

template <class Half, TokenFormat kFormat, class Launch>
__global__ void __launch_bounds__(AttentionStorage::kThreads, 1)
    wide_kernel(const __grid_constant__ Launch params, const __grid_constant__ KeyRuns runs) {
  auto& storage = gpu::dynamic_shared<AttentionStorage>();
  ptx::let_next_kernel_launch();
  if (threadIdx.x == AttentionStorage::kThreads - 1) {
    storage.init();
    ptx::fence_barrier_init();
    if (gpu::kIsDense<Launch>) runs.prefetch();
  }
  gpu::touch_parameters(params);
  ptx::wait_for_earlier_kernels();
  storage.schedule(params).first(params, storage.tiles, storage.items[0]);
  __syncwarp();

  const int warpgroup = gpu::Warp::uniform_index() / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::raise_registers<184>();
    Weigher<Half, kFormat, Launch>(storage, params).run();
  } else {
    ptx::lower_registers<160>();
    Summer<Half, kFormat, Launch>(storage, params, runs, warpgroup - 1).run();
  }
}

}  // namespace

void attend_wide(const AttentionParams& params, const Context& context) {
  gpu::with_types(params, [&]<class Types>(Types) {
    gpu::run_dense<wide_kernel<typename Types::Half, Types::kFormat, gpu::AttentionLaunch>, AttentionStorage>(
        params, context, KeyRuns::of(params));
  });
}

void attend_wide(const SparseParams& params, const Context& context) {
  gpu::with_types(params, [&]<class Types>(Types) {
    gpu::run_sparse<wide_kernel<typename Types::Half, Types::kFormat, gpu::SparseLaunch>, AttentionStorage>(
        params, context, KeyRuns{});
  });
}

}  // namespace kvsieve::hopper

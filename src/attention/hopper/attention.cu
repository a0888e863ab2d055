// Attention with wgmma, for compute capability 9.0.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attention/backends.h"
#include "attention/gpu/run.cuh"
#include "attention/hopper/key_runs.cuh"
#include "attention/hopper/storage.cuh"
#include "attention/hopper/summer.cuh"
#include "attention/hopper/weigher.cuh"

namespace kvsieve::hopper {
namespace {

template <class Half>
__global__ void __launch_bounds__(AttentionStorage::kThreads, 1)
    attention_kernel(const __grid_constant__ gpu::AttentionLaunch params, const __grid_constant__ KeyRuns runs) {
  auto& storage = gpu::dynamic_shared<AttentionStorage>();
  ptx::let_next_kernel_launch();
  if (threadIdx.x == AttentionStorage::kThreads - 1) {
    storage.init();
    ptx::fence_barrier_init();
    runs.prefetch();
  }
  gpu::touch_parameters(params);
  ptx::wait_for_earlier_kernels();
  storage.schedule.first(params, storage.tiles, storage.items[0]);
  __syncwarp();

  const int warpgroup = gpu::Warp::uniform_index() / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::raise_registers<184>();
    Weigher<Half>(storage, params).run();
  } else {
    ptx::lower_registers<160>();
    Summer<Half>(storage, params, runs, warpgroup - 1).run();
  }
}

}  // namespace

void mla_attention(const AttentionParams& params, const Context& context) {
  const KeyRuns runs = KeyRuns::of(params);
  if (params.dtype == DType::kFloat16)
    return gpu::run_attention<attention_kernel<__half>, AttentionStorage>(params, context, runs);
  gpu::run_attention<attention_kernel<__nv_bfloat16>, AttentionStorage>(params, context, runs);
}

}  // namespace kvsieve::hopper

// The wide attention kernel: wgmma on 64 queries and 64 keys at a time.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "attention/gpu/run.cuh"
#include "attention/hopper/key_runs.cuh"
#include "attention/hopper/wide/storage.cuh"
#include "attention/hopper/wide/summer.cuh"
#include "attention/hopper/wide/weigher.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::wide {
namespace {

template <class Half, class Format, class Launch>
__global__ void __launch_bounds__(Storage::kThreads, 1)
    wide_kernel(const __grid_constant__ Launch params, const __grid_constant__ KeyRuns runs) {
  auto& storage = gpu::dynamic_shared<Storage>();
  if (threadIdx.x == Storage::kThreads - 1) {
    storage.init();
    ptx::fence_barrier_init();
    if (gpu::kIsDense<Launch>) runs.prefetch();
  }
  gpu::wait_for_earlier_kernels(params);
  storage.schedule(params).first(params, storage.tiles, storage.items[0]);
  __syncwarp();

  const int warpgroup = gpu::Warp::uniform_index() / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::raise_registers<184>();
    Weigher<Half, Format, Launch>(storage, params).run();
  } else {
    ptx::lower_registers<160>();
    Summer<Half, Format, Launch>(storage, params, runs, warpgroup - 1).run();
  }
}

}  // namespace
}  // namespace kvsieve::hopper::wide

namespace kvsieve::gpu {

template <class Launch>
void launch_wide(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream) {
  with_half_and_format(params, [&]<class Half, class Format>(Half, Format) {
    launch_attention<AttentionKernel::kWide, hopper::wide::wide_kernel<Half, Format, Launch>, hopper::wide::Storage>(
        device, step, stream, params, hopper::KeyRuns::of(params));
  });
}

template void launch_wide(const DeviceFacts&, const AttentionLaunch&, const AttentionStep&, void*);
template void launch_wide(const DeviceFacts&, const SparseLaunch&, const AttentionStep&, void*);

}  // namespace kvsieve::gpu

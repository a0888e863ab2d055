// The wide attention kernel: wgmma on 64 queries and 64 keys of 16-bit values at a time.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <concepts>

#include "attention/gpu/run.cuh"
#include "attention/hopper/wide/loader.cuh"
#include "attention/hopper/wide/storage.cuh"
#include "attention/hopper/wide/summer.cuh"
#include "attention/hopper/wide/weigher.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::wide {
namespace {

template <class Half, class Launch>
__global__ void __launch_bounds__(Storage<Launch>::kThreads, 1)
    wide_kernel(const __grid_constant__ Launch params, const __grid_constant__ KeyRuns runs) {
  using Shared = Storage<Launch>;
  static_assert(sizeof(Shared) <= 227 * 1024);
  if constexpr (gpu::kIsSecondWay<Launch>) {
    if (gpu::leaves_batch_to_first_way(params.votes)) return;
  }
  auto& storage = gpu::dynamic_shared<Shared>();
  if (threadIdx.x == Shared::kThreads - 1) {
    storage.init();
    ptx::fence_barrier_init();
    if (gpu::kIsDense<Launch>) runs.prefetch();
  }
  gpu::wait_for_earlier_kernels(params);
  storage.jobs.find_first(params, storage.tiles);
  if (gpu::kIsDense<Launch>) ptx::fence_async_proxy();  // the copy engine writes the tiles next
  ptx::named_barrier<0, Shared::kThreads>();

  const int warpgroup = Warp::uniform_index() / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::lower_registers<24>();
    Loader<Launch>(storage, params, runs).run();
  } else if (warpgroup == 1) {
    ptx::raise_registers<168>();
    Weigher<Half, Launch>(storage, params).run();
  } else {
    ptx::raise_registers<160>();
    Summer<Half, Launch>(storage, params, warpgroup - 2).run();
  }
}

}  // namespace
}  // namespace kvsieve::hopper::wide

namespace kvsieve::gpu {

template <class Launch>
void launch_wide(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream) {
  with_half_and_format(params, [&]<class Half, std::same_as<HalfToken> Format>(Half, Format) {
    launch_attention<AttentionKernel::kWide, hopper::wide::wide_kernel<Half, Launch>, hopper::wide::Storage<Launch>>(
        device, step, stream, params, hopper::KeyRuns::of(params));
  });
}

template void launch_wide(const DeviceFacts&, const AttentionLaunch&, const AttentionStep&, void*);
template void launch_wide(const DeviceFacts&, const SparseLaunch&, const AttentionStep&, void*);
template void launch_wide(const DeviceFacts&, const UnionLaunch&, const AttentionStep&, void*);

template <>
void launch_wide(const DeviceFacts& device, const UnpackedLaunch& params, const AttentionStep& step, void* stream) {
  launch_attention<AttentionKernel::kWide, hopper::wide::wide_kernel<__nv_bfloat16, UnpackedLaunch>,
                   hopper::wide::Storage<UnpackedLaunch>>(device, step, stream, params, hopper::KeyRuns{});
}

}  // namespace kvsieve::gpu

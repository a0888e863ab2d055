// The narrow attention kernel: wgmma on 64 keys and 16 or 32 queries at a time.
#include "attention/gpu/run.cuh"
#include "attention/hopper/narrow/loader.cuh"
#include "attention/hopper/narrow/multiplier.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "attention/hopper/narrow/summer.cuh"
#include "attention/hopper/narrow/weigher.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::narrow {
namespace {

template <class Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1)
    narrow_kernel(const __grid_constant__ typename Shared::Launch params, const __grid_constant__ KeyRuns runs) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  auto& storage = gpu::dynamic_shared<Shared>();
  const int warp = Warp::uniform_index();
  if (ptx::elect_one()) {
    storage.init(Shared::kThreads / Warp::kThreads - 1 - warp);
    ptx::fence_barrier_init();
    if (gpu::kIsDense<typename Shared::Launch> && warp == 0) runs.prefetch();
  }
  gpu::touch_parameters(params);
  // If it can, the block finds its first item before the earlier kernels end. Each role waits before its first load.
  if (storage.schedule.reads(params)) gpu::wait_for_earlier_kernels();
  storage.schedule.first(params, storage.tiles, storage.jobs[0].item);
  if (gpu::kIsDense<typename Shared::Launch>) ptx::fence_async_proxy();  // the copy engine writes the tiles next
  ptx::named_barrier<0, Shared::kThreads>();

  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::lower_registers<40>();
    Loader<Shared>(storage, params, runs).run();
  } else if (warpgroup == 1) {
    ptx::raise_registers<Shared::kHasSpareRegisters ? 144 : 112>();
    Multiplier<Shared>(storage, params).run();
  } else if (warpgroup == 2) {
    ptx::lower_registers<72>();
    Weigher<Shared>(storage, params).run();
  } else {
    ptx::raise_registers<Shared::kHasSpareRegisters ? 112 : 128>();
    if (Shared::Format::kEndsPlain && warpgroup == 4)
      return Summer<Shared, Shared::Format::kEndsPlain>(storage, 1).run();
    Summer<Shared>(storage, warpgroup - 3).run();
  }
}

template <gpu::AttentionKernel kWhich, class Launch>
void launch(const gpu::DeviceFacts& device, const Launch& params, const gpu::AttentionStep& step, void* stream) {
  gpu::with_half_and_format(params, [&]<class Half, class Format>(Half, Format) {
    using Shared = Storage<Half, Format, gpu::tile_of(kWhich).queries, Launch>;
    gpu::launch_attention<kWhich, narrow_kernel<Shared>, Shared>(device, step, stream, params, KeyRuns::of(params));
  });
}

}  // namespace
}  // namespace kvsieve::hopper::narrow

namespace kvsieve::gpu {

template <class Launch>
void launch_narrow(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream) {
  if (step.kernel == AttentionKernel::kNarrow16)
    return hopper::narrow::launch<AttentionKernel::kNarrow16>(device, params, step, stream);
  hopper::narrow::launch<AttentionKernel::kNarrow32>(device, params, step, stream);
}

template void launch_narrow(const DeviceFacts&, const AttentionLaunch&, const AttentionStep&, void*);
template void launch_narrow(const DeviceFacts&, const SparseLaunch&, const AttentionStep&, void*);

}  // namespace kvsieve::gpu

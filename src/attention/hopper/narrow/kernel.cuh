// The narrow attention kernel: wgmma on 64 keys and 16, 32 or 64 queries at a time.
#pragma once

#include "attention/gpu/run.cuh"
#include "attention/hopper/narrow/loader.cuh"
#include "attention/hopper/narrow/roles.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "attention/hopper/narrow/summer.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::hopper::narrow {

template <class Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1)
    narrow_kernel(const __grid_constant__ typename Shared::Launch params, const __grid_constant__ KeyRuns runs) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  if constexpr (gpu::kIsUnion<typename Shared::Launch>) {
    if (gpu::leaves_batch_to_first_way(params.votes)) return;
  }
  auto& storage = gpu::dynamic_shared<Shared>();
  const int warp = Warp::uniform_index();
  if (ptx::elect_one()) {
    storage.init(Shared::kThreads / Warp::kThreads - 1 - warp);
    ptx::fence_barrier_init();
    if (gpu::kIsDense<typename Shared::Launch> && warp == 0) runs.prefetch();
  }
  gpu::touch_parameters(params);
  // If it can, the block finds its first item before the earlier kernels end. Each role waits before its first load.
  if (decltype(storage.jobs)::Schedule::reads(params)) gpu::wait_for_earlier_kernels();
  storage.jobs.find_first(params, storage.tiles);
  if (gpu::kIsDense<typename Shared::Launch>) ptx::fence_async_proxy();  // the copy engine writes the tiles next
  ptx::named_barrier<0, Shared::kThreads>();

  constexpr int kFirstSummer = Shared::kThreads / kWarpgroupThreads - 2;
  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup == 0) {
    ptx::lower_registers<Shared::kIsFused ? 24 : 40>();
    load_tiles(storage, params, runs);
  } else if (warpgroup >= kFirstSummer) {
    ptx::raise_registers<Shared::kIsFused ? 168 : (Shared::kHasSpareRegisters ? 112 : 128)>();
    if (Shared::Format::kEndsPlain && warpgroup > kFirstSummer)
      return Summer<Shared, Shared::Format::kEndsPlain>(storage, 1).run();
    Summer<Shared>(storage, warpgroup - kFirstSummer).run();
  } else if constexpr (Shared::kIsFused) {
    ptx::raise_registers<152>();
    multiply_and_weigh_tiles(storage, params);
  } else if (warpgroup == 1) {
    // Only widening takes many registers.
    if constexpr (Shared::kIsFp8) ptx::raise_registers<Shared::kHasSpareRegisters ? 144 : 112>();
    if constexpr (!Shared::kIsFp8) ptx::lower_registers<80>();
    multiply_tiles(storage, params);
  } else {
    if constexpr (Shared::kIsFp8) ptx::lower_registers<72>();
    weigh_tiles(storage, params);
  }
}

}  // namespace kvsieve::hopper::narrow

namespace kvsieve::gpu {

template <AttentionKernel kWhich, class Launch>
void launch_narrow(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream) {
  with_half_and_format(params, [&]<class Half, HopperToken Format>(Half, Format) {
    if constexpr (Format::kIsPacked || kWhich != AttentionKernel::kNarrow64) {
      using Shared = hopper::narrow::Storage<Half, Format, tile_of(kWhich).queries, Launch>;
      launch_attention<kWhich, hopper::narrow::narrow_kernel<Shared>, Shared>(device, step, stream, params,
                                                                              hopper::KeyRuns::of(params));
    }
  });
}

}  // namespace kvsieve::gpu

// The sliced attention kernel: mma.sync on 8, 16 or 32 heads and 32 of V4.1's tokens at a time. A cluster takes the
// pieces of a split row, and blocks that have whole rows take them in turn.
#include "attention/gpu/run.cuh"
#include "attention/hopper/sliced/loader.cuh"
#include "attention/hopper/sliced/storage.cuh"
#include "attention/hopper/sliced/weigher.cuh"
#include "attention/hopper/sliced/worker.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/cluster.cuh"

namespace kvsieve::hopper::sliced {
namespace {

template <class Shared>
__global__ void __launch_bounds__(Shared::kThreads, 1) sliced_kernel(const __grid_constant__ SparseLaunch params, int knob) {
  static_assert(sizeof(Shared) <= 227 * 1024);
  auto& storage = gpu::dynamic_shared<Shared>();
  const int warp = Warp::uniform_index();
  if (ptx::elect_one()) {
    storage.init(warp, params.pieces.remainder(blockIdx.x), params.pieces);
    ptx::fence_barrier_init();
  }
  __syncthreads();
  if (params.pieces > 1) gpu::Cluster::arrive();
  gpu::touch_parameters(params);
  if (warp < kWorkers) {
    ptx::raise_registers<200>();
    Worker<Shared>(storage, params, warp).run();
  } else if (warp < kWorkers + kWarpgroupWarps) {
    ptx::lower_registers<64>();
    Weigher<Shared>(storage, params, warp - kWorkers).run();
  } else {
    ptx::lower_registers<48>();
    Loader<Shared>(storage, params, warp - kWorkers - kWarpgroupWarps, knob).run();
    if (params.pieces > 1) gpu::Cluster::wait();
  }
}

}  // namespace
}  // namespace kvsieve::hopper::sliced

namespace kvsieve::gpu {

void launch_sliced(const DeviceFacts& device, const SparseLaunch& params, int heads, int blocks, int knob, void* stream) {
  using namespace hopper::sliced;
  const auto launch = [&]<class Shared>() {
    launch_dependent<sliced_kernel<Shared>, sizeof(Shared)>(
        device, {blocks, Shared::kThreads, sizeof(Shared), params.pieces > 1 ? int{params.pieces} : 0}, stream, params, knob);
  };
  if (heads == 8) return launch.template operator()<Storage<8>>();
  if (heads == 16) return launch.template operator()<Storage<16>>();
  launch.template operator()<Storage<32>>();
}

}  // namespace kvsieve::gpu

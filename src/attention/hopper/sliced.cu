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
__global__ void __launch_bounds__(Shared::kThreads, 1) sliced_kernel(const __grid_constant__ SparseLaunch params) {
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
    Loader<Shared>(storage, params, warp - kWorkers - kWarpgroupWarps).run();
    if (params.pieces > 1) gpu::Cluster::wait();
  }
}

}  // namespace
}  // namespace kvsieve::hopper::sliced

namespace kvsieve::gpu {

void launch_sliced(const DeviceFacts& device, const SparseLaunch& params, const AttentionStep& step, void* stream) {
  using enum AttentionKernel;
  const auto launch = [&]<AttentionKernel kWhich>() {
    using Shared = hopper::sliced::Storage<tile_of(kWhich).queries>;
    launch_attention<kWhich, hopper::sliced::sliced_kernel<Shared>, Shared>(device, step, stream, params);
  };
  if (step.kernel == kSliced8) return launch.template operator()<kSliced8>();
  if (step.kernel == kSliced16) return launch.template operator()<kSliced16>();
  launch.template operator()<kSliced32>();
}

}  // namespace kvsieve::gpu

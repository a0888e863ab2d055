// reset_swap_state and remap_slots on sm_80 and later: a block for each line, and a thread for each slot.
#include "cuda/launch.cuh"
#include "swap/backends.h"

namespace kvsieve::gpu {
namespace {

constexpr int kThreads = 256;

__global__ void __launch_bounds__(kThreads) reset_swap_state_kernel(const __grid_constant__ ResetParams params) {
  wait_for_earlier_kernels();
  params.reset(static_cast<int>(blockIdx.x), static_cast<int>(threadIdx.x), kThreads);
}

__global__ void __launch_bounds__(kThreads) remap_slots_kernel(const __grid_constant__ RemapParams params) {
  const unsigned item = blockIdx.x * kThreads + threadIdx.x;
  wait_for_earlier_kernels();
  if (item < static_cast<unsigned>(params.grid.size)) params.remap(static_cast<int>(item));
}

}  // namespace

void reset_swap_state(const ResetParams& params, const Context& context) {
  const LaunchShape shape{params.grid.size, kThreads};
  launch_dependent<reset_swap_state_kernel>(current_device_facts(), shape, context.stream, params);
}

void remap_slots(const RemapParams& params, const Context& context) {
  const LaunchShape shape{static_cast<int>(ceil_div<std::int64_t>(params.grid.size, kThreads)), kThreads};
  launch_dependent<remap_slots_kernel>(current_device_facts(), shape, context.stream, params);
}

}  // namespace kvsieve::gpu

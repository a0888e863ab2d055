// window_slots on sm_80 and later. A block takes a row.
#include "cuda/launch.cuh"
#include "prepare/warp_lanes.cuh"
#include "prepare/window/window.h"

namespace kvsieve::gpu {
namespace {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads) window_slots_kernel(const __grid_constant__ WindowParams params) {
  wait_for_earlier_kernels(params);
  const RowWindow window(params, static_cast<int>(blockIdx.x),
                         [&](int row) { return find_request(params.batch, row); });
  if (threadIdx.x == 0) window.fault().report(params.fault_address);
  window.write(static_cast<int>(threadIdx.x), kThreads);
}

}  // namespace

void window_slots(WindowParams params, const Context& context) {
  params.fault_address = fault_address();
  const LaunchShape shape{params.batch.num_rows, kThreads};
  launch_dependent<window_slots_kernel>(current_device_facts(), shape, context.stream, params);
}

}  // namespace kvsieve::gpu

// rotate_heads on sm_80 and later. In the first blocks a thread looks for a row's faults, and in the others a few lanes
// take a head.
#include "cuda/launch.cuh"
#include "prepare/faults.h"
#include "prepare/heads/head.h"
#include "prepare/warp_lanes.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kThreads = 128;

template <bool kOnlyTurns>
constexpr int kHeadLanes = kOnlyTurns ? 4 : 8;

template <DType kType, bool kOnlyTurns>
__global__ void __launch_bounds__(kThreads)
    rotate_heads_kernel(const __grid_constant__ HeadParams params, int checking_blocks) {
  constexpr int kLanes = kHeadLanes<kOnlyTurns>;
  touch_parameters(params);
  const int block = static_cast<int>(blockIdx.x);
  if (block < checking_blocks) {
    const int row = block * kThreads + static_cast<int>(threadIdx.x);
    wait_for_earlier_kernels();
    if (row < params.batch.num_rows) row_fault(params.rotation, params.batch, 0, row).report(params.fault_address);
    return;
  }
  const int index = (block - checking_blocks) * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes);
  rotate_head<kType, kOnlyTurns>(WarpLanes<kLanes>(), params, lesser(index, params.count - 1), index < params.count);
}

template <DType kType, bool kOnlyTurns>
void launch(const HeadParams& params, void* stream) {
  const int checking_blocks = ceil_div(params.batch.num_rows, kThreads);
  const LaunchShape shape{checking_blocks + ceil_div(params.count, kThreads / kHeadLanes<kOnlyTurns>), kThreads};
  launch_dependent<rotate_heads_kernel<kType, kOnlyTurns>>(current_device_facts(), shape, stream, params,
                                                           checking_blocks);
}

}  // namespace

void rotate_heads(HeadParams params, const Context& context) {
  params.fault_address = fault_address();
  with_float_type(params.dtype, [&]<DType kType>() {
    params.only_turns() ? launch<kType, true>(params, context.stream) : launch<kType, false>(params, context.stream);
  });
}

}  // namespace kvsieve::gpu

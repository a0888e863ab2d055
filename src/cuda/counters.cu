#include "cuda/counters.h"

#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/workspace.h"

namespace kvsieve::gpu {
namespace {

__global__ void clear_kernel(std::uint32_t* counters) {
  ptx::let_next_kernel_launch();  // the next kernel is ours
  wait_for_earlier_kernels();     // they may still be using this memory
  counters[threadIdx.x] = 0;
}

}  // namespace

void clear_counters(const DeviceFacts& device, const Context& context) {
  launch_dependent<clear_kernel>(device, {1, kMaxBlocks}, context.stream,
                                 static_cast<std::uint32_t*>(context.workspace));
}

}  // namespace kvsieve::gpu

#include "cuda/counters.h"

#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/workspace.h"

namespace kvsieve::gpu {
namespace {

constexpr int kThreads = 1024;

__global__ void clear_kernel(int4* zeros, int count) {
  ptx::let_next_kernel_launch();  // the next kernel is ours
  wait_for_earlier_kernels();     // they may still be using this memory
  if (const int i = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x); i < count) zeros[i] = {};
}

}  // namespace

void clear_counters(const DeviceFacts& device, const Context& context, int cut_rows) {
  const int count = row_bins_part(cut_rows).end() / static_cast<int>(sizeof(int4));
  launch_dependent<clear_kernel>(device, {ceil_div(count, kThreads), lesser(count, kThreads)}, context.stream,
                                 static_cast<int4*>(context.workspace), count);
}

}  // namespace kvsieve::gpu

// Chooses topk's kernel from the width and the number of rows.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "common/cuda_device.h"
#include "common/launch.cuh"
#include "select/counters.cuh"
#include "select/select_kernel.cuh"
#include "topk/backends.h"
#include "topk/gpu/narrow_kernel.cuh"
#include "topk/gpu/wide_rows.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kMaxNarrowWidth = 4096;

bool may_split(int num_rows, int width, int num_sms) {
  return width >= kMinSplitSize && max_row_parts(num_rows, max_blocks(num_sms)) > 1;
}

template <class Score, int kValues>
void launch_narrow(const DeviceFacts& device, const SelectionParams& params, void* stream) {
  constexpr std::size_t kMaxBytes = sizeof(NarrowStorage) + 4 * kMaxK;
  static_assert(kMaxBytes <= 48 * 1024);
  const int warps = greater(ceil_div(params.width, kValues * Warp::kThreads), 1);
  const std::size_t bytes = sizeof(NarrowStorage) + 4 * lesser(params.k, params.width);
  launch_dependent<narrow_kernel<Score, kValues>>(device, {params.num_rows, warps * Warp::kThreads, bytes}, stream,
                                                  params);
}

template <class Score>
void run(const SelectionParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  int max_narrow = kMaxNarrowWidth;
  bool few = params.num_rows <= device.num_sms;
#ifdef TUNE
  if (getenv("NARROW")) max_narrow = atoi(getenv("NARROW"));
  if (getenv("FEW")) few = atoi(getenv("FEW"));
#endif
  if (params.width <= max_narrow) {
    // More warps finish a row sooner, and fewer spend less on each.
    if (params.width <= 8 * (few ? Team::kThreads : Warp::kThreads)) {
      return launch_narrow<Score, 8>(device, params, context.stream);
    }
    return launch_narrow<Score, 32>(device, params, context.stream);
  }

  SplitScratch split;
  int blocks =
      has_two_blocks_per_sm(params.num_rows, device) ? params.num_rows : lesser(params.num_rows, device.num_sms);
#ifdef TUNE
  if (getenv("PERSIST")) blocks = lesser(blocks, 264);
#endif
  if (may_split(params.num_rows, params.width, device.num_sms)) {
    if (!context.workspace_is_clean) clear_counters(device, context);
    split = {static_cast<std::uint32_t*>(context.workspace),
             static_cast<std::byte*>(context.workspace) + kCounterBytes};
    blocks = device.num_sms;
  }
  launch_select(device, WideRows<Score>{params}, params.k, split, blocks, context.stream);
}

}  // namespace

std::size_t topk_workspace_bytes(int num_rows, int width, int k, int num_sms) {
  return may_split(num_rows, width, num_sms) ? kCounterBytes + SplitScratch::picks_bytes(k, max_blocks(num_sms)) : 0;
}

void topk(const SelectionParams& params, const Context& context) {
  if (params.dtype == DType::kFloat16) return run<__half>(params, context);
  if (params.dtype == DType::kBFloat16) return run<__nv_bfloat16>(params, context);
  run<float>(params, context);
}

}  // namespace kvsieve::gpu

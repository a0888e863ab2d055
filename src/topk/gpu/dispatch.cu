// Chooses topk's kernel from k, the width and the number of rows.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "select/counters.cuh"
#include "select/select_kernel.cuh"
#include "topk/backends.h"
#include "topk/gpu/cluster_kernel.cuh"
#include "topk/gpu/one_pass_kernel.cuh"
#include "topk/gpu/streamed_rows.cuh"
#include "topk/gpu/tournament_kernel.cuh"

namespace kvsieve::gpu {
namespace {

bool may_split(int num_rows, int width, int num_sms) {
  return width >= kMinSplitSize && max_row_parts(num_rows, max_blocks(num_sms)) > 1;
}

template <class Score>
void run(const SelectionParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  if (params.k <= kMaxTournamentK && params.width <= kMaxTournamentThreads * kTournamentScores) {
    return launch_tournament<Score>(device, params, context.stream);
  }
  if (params.width <= kMaxOnePassWidth && !params.fills) return launch_one_pass<Score>(device, params, context.stream);
  if (const int blocks = cluster_blocks<Score>(device, params); blocks > 0) {
    return launch_clusters<Score>(device, params, blocks, context.stream);
  }

  SplitScratch split;
  int blocks =
      has_two_blocks_per_sm(params.num_rows, device) ? params.num_rows : lesser(params.num_rows, device.num_sms);
  if (may_split(params.num_rows, params.width, device.num_sms)) {
    if (!context.workspace_is_clean) clear_counters(device, context);
    split = {static_cast<std::uint32_t*>(context.workspace),
             static_cast<std::byte*>(context.workspace) + kCounterBytes};
    blocks = device.num_sms;
  }
  launch_select(device, StreamedRows<Score>{params}, params.k, split, blocks, context.stream);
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

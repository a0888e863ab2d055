// Launches what topk's route names.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#include "cuda/counters.h"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "select/select_kernel.cuh"
#include "topk/backends.h"
#include "topk/gpu/one_pass_kernel.cuh"
#include "topk/gpu/one_pass_pieces_kernel.cuh"
#include "topk/gpu/streamed_rows.cuh"
#include "topk/gpu/tournament_kernel.cuh"
#include "topk/route.h"

namespace kvsieve::gpu {
namespace {

template <class Score>
void run(const SelectionParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const Card card(device, context.max_sms);
  const TopkShape shape{.num_rows = params.num_rows,
                        .width = params.width,
                        .k = params.k,
                        .fills = params.fills,
                        .may_split = params.block_pages.page_table == nullptr && context.workspace_bytes > 0,
                        .workspace_is_clean = context.workspace_is_clean,
                        .has_targets = has_targets(params)};
  const TopkRoute route = route_topk(shape, card);
  if (route.clears) clear_counters(device, context, ceil_div(route.blocks, 2));
  const Exchange exchange(context.workspace, params.k, max_blocks(device.num_sms));
  switch (route.kernel) {
    case TopkRoute::Kernel::kTournament:
      return launch_tournament<Score>(device, params, route, context.stream);
    case TopkRoute::Kernel::kOnePass:
      return launch_one_pass<Score>(device, params, route, context.stream);
    case TopkRoute::Kernel::kOnePassPieces:
      return launch_one_pass_pieces<Score>(device, params, exchange, route, context.stream);
    case TopkRoute::Kernel::kSelect:
      return launch_select(device, StreamedRows<Score>{params}, params.k, exchange, route.grid, context.stream,
                           shape.has_targets ? params.width : INT32_MAX);
  }
}

}  // namespace

std::size_t topk_workspace_bytes(int num_rows, int width, int k, int num_sms) {
  return may_split(num_rows, width, num_sms) ? Exchange(nullptr, k, max_blocks(num_sms)).last_part().end() : 0;
}

void topk(const SelectionParams& params, const Context& context) {
  if (params.dtype == DType::kFloat16) return run<__half>(params, context);
  if (params.dtype == DType::kBFloat16) return run<__nv_bfloat16>(params, context);
  run<float>(params, context);
}

}  // namespace kvsieve::gpu

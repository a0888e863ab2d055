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
#include "topk/gpu/cluster_kernel.cuh"
#include "topk/gpu/one_pass_kernel.cuh"
#include "topk/gpu/streamed_rows.cuh"
#include "topk/gpu/tournament_kernel.cuh"
#include "topk/route.h"

namespace kvsieve::gpu {
namespace {

WorkspacePart picks_part(int k, int num_sms) {
  return counters_part().then(SplitScratch::picks_bytes(k, max_blocks(num_sms)));
}

template <class Score>
void run(const SelectionParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const Card card(device, context.max_sms);
  const TopkShape shape{
      params.num_rows,           params.width, params.k, params.fills, params.block_pages.page_table != nullptr,
      context.workspace_is_clean};
  const TopkRoute route = route_topk(shape, card, [&](int blocks) { return resident_clusters<Score>(device, blocks); });
  if (route.clears) clear_counters(device, context);
  switch (route.kernel) {
    case TopkRoute::Kernel::kTournament:
      return launch_tournament<Score>(device, params, route, context.stream);
    case TopkRoute::Kernel::kOnePass:
      return launch_one_pass<Score>(device, params, route, context.stream);
    case TopkRoute::Kernel::kCluster:
      return launch_clusters<Score>(device, params, route, context.stream);
    case TopkRoute::Kernel::kSelect:
      SplitScratch split;
      if (route.splits) {
        split = {counters_part().in<std::uint32_t>(context.workspace),
                 picks_part(params.k, card.sms).in(context.workspace)};
      }
      return launch_select(device, StreamedRows<Score>{params}, params.k, split, {route.blocks, max_blocks(card.sms)},
                           context.stream);
  }
}

}  // namespace

std::size_t topk_workspace_bytes(int num_rows, int width, int k, int num_sms) {
  return may_split(num_rows, width, num_sms) ? picks_part(k, num_sms).end() : 0;
}

int resident_topk_clusters(int blocks) { return resident_clusters<float>(current_device_facts(), blocks); }

void topk(const SelectionParams& params, const Context& context) {
  if (params.dtype == DType::kFloat16) return run<__half>(params, context);
  if (params.dtype == DType::kBFloat16) return run<__nv_bfloat16>(params, context);
  run<float>(params, context);
}

}  // namespace kvsieve::gpu

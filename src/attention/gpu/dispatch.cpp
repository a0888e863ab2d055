// Launches what attention's route names.
#include "attention/backends.h"
#include "attention/gpu/kernels.h"
#include "cuda/counters.h"

namespace kvsieve::gpu {
namespace {

AttentionShape shape_of(const QueryParams& params, int max_length, std::optional<int> num_requests,
                        const Context& context) {
  return {.num_rows = params.num_rows,
          .num_heads = params.num_heads,
          .max_length = max_length,
          .num_requests = num_requests,
          .is_packed = params.format != kHalfTokens,
          .batch_invariant = params.batch_invariant,
          .workspace_is_clean = context.workspace_is_clean};
}

template <class Launch>
void run(const DeviceFacts& device, const Launch& params, const AttentionStep& step, const Context& context) {
  if (step.clears) clear_counters(device, context);
  if (step.kernel == AttentionKernel::kPortable) {
    launch_portable(device, params, step, context.stream);
  } else if (step.kernel == AttentionKernel::kWide) {
    launch_wide(device, params, step, context.stream);
  } else {
    launch_narrow(device, params, step, context.stream);
  }
  if (step.merge_blocks > 0)
    merge_partials(device, {params, params.scratch, step.pieces}, step.merge_blocks, context.stream);
}

}  // namespace

void attend(Backend backend, const AttentionParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const auto run_step = [&](const AttentionStep& step) {
    AttentionLaunch launch{params, AttentionScratch::at(context.workspace, step.partials), step.items};
    launch.takes = step.takes;
    if (step.merge_blocks == 0) launch.scratch.num_partials = nullptr;
    if (step.items == step.blocks) launch.scratch.tickets = nullptr;
    run(device, launch, step, context);
  };
  const auto num_requests = params.q_indptr.data != nullptr ? std::optional(params.num_requests) : std::nullopt;
  const DenseRoute route =
      route_dense(shape_of(params, params.max_length(), num_requests, context), backend, Card(device, context.max_sms));
  run_step(route.first);
  if (route.second) run_step(*route.second);
}

void attend(Backend backend, const SparseParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const AttentionShape shape = shape_of(params, params.lists[0].width + params.lists[1].width, std::nullopt, context);
  const AttentionStep step = route_sparse(shape, backend, Card(device, context.max_sms));
  const int query_tiles = ceil_div(shape.num_heads, tile_of(step.kernel).queries);
  run(device,
      SparseLaunch{params, AttentionScratch::at(context.workspace, step.partials), step.items, query_tiles,
                   step.pieces},
      step, context);
}

std::size_t attention_workspace_bytes(int num_sms) { return AttentionScratch::bytes(max_partials(num_sms)); }

}  // namespace kvsieve::gpu

// Launches what attention's route names.
#include <algorithm>
#include <type_traits>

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
          .is_packed = is_packed(params.format) && !is_widened(params.format),
          .is_widened = is_widened(params.format),
          .batch_invariant = params.batch_invariant,
          .workspace_is_clean = context.workspace_is_clean};
}

template <class Launch>
void launch(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream) {
  using enum AttentionKernel;
  if (step.kernel == kWide) return launch_wide(device, params, step, stream);
  if (step.kernel == kNarrow64) return launch_narrow<kNarrow64>(device, params, step, stream);
  if constexpr (std::is_same_v<Launch, SparseLaunch>) {
    if (is_clustered(step.kernel)) return launch_clustered(device, params, step, stream);
    if (is_sliced(step.kernel)) return launch_sliced(device, params, step, stream);
  }
  if constexpr (!std::is_same_v<Launch, UnionLaunch>) {
    if (step.kernel == kNarrow16) return launch_narrow<kNarrow16>(device, params, step, stream);
    if (step.kernel == kNarrow32) return launch_narrow<kNarrow32>(device, params, step, stream);
    launch_portable(device, params, step, stream);
  }
}

template <class T>
void skip_rows(Vectors<T>& vectors, int rows) {
  if (vectors.data != nullptr) vectors.data = vectors.at(rows, 0);
}

SparseParams slab_of(SparseParams params, int first_row, int rows) {
  params.num_rows = rows;
  skip_rows(params.queries.latent, first_row);
  skip_rows(params.queries.rope, first_row);
  skip_rows(params.out, first_row);
  skip_rows(params.lse, first_row);
  skip_rows(params.max_logits, first_row);
  for (SlotList& list : params.lists) {
    if (list.slots.data != nullptr) list.slots = list.slots.shifted(first_row * list.row_stride);
    if (list.counts.data != nullptr) list.counts = list.counts.shifted(first_row * list.counts.stride);
  }
  return params;
}

void attend_slab(const DeviceFacts& device, const SparseParams& params, const SparseRoute& route,
                 const Context& context) {
  const AttentionStep& step = route.by_row;
  const auto query_tiles = [&](const AttentionStep& of) {
    return ceil_div(int{params.num_heads}, tile_of(of.kernel).queries);
  };
  SparseLaunch rows{
      params, AttentionScratch::at(context.workspace, step.partials), step.items, query_tiles(step), step.pieces, {}};
  if (const auto& by_union = route.by_union) {
    const WorkspacePart votes = votes_part(step.partials, by_union->sampled_groups);
    rows.votes = {votes.in<int>(context.workspace), by_union->sampled_groups};
    const AttentionStep& other = by_union->attention;
    const UnionLaunch groups{{params, rows.scratch, other.items, 1, other.pieces, rows.votes},
                             Unions::at(context.workspace, votes, by_union->groups, by_union->group_rows,
                                        params.lists[0].width + params.lists[1].width),
                             by_union->group_rows,
                             round_up(int{params.num_heads}, 8)};
    sample_unions(device, groups, *by_union, context.stream);
    launch(device, rows, step, context.stream);
    make_unions(device, groups, *by_union, context.stream);
    launch(device, groups, other, context.stream);
  } else if (const auto& by_unpacking = route.by_unpacking) {
    rows.votes = {votes_part(0, 1).in<int>(context.workspace), 1};
    const AttentionStep& other = by_unpacking->attention;
    const UnpackedLaunch unpacked{{params, rows.scratch, other.items, query_tiles(other), other.pieces, rows.votes},
                                  UnpackedTokens::at(context.workspace, votes_part(0, 1),
                                                     params.lists[0].cache.num_slots, params.lists[1].cache.num_slots)};
    unpack_tokens(device, unpacked, *by_unpacking, context.stream);
    launch(device, rows, step, context.stream);
    launch_wide(device, unpacked, other, context.stream);
  } else {
    launch(device, rows, step, context.stream);
  }
  if (step.merge_blocks > 0)
    merge_partials(device, {params, rows.scratch, route.by_union ? 1 : step.pieces}, step.merge_blocks, context.stream);
}

}  // namespace

void attend(Backend backend, const AttentionParams& params, const Context& context) {
  backend = route_format(backend, params.format);
  const DeviceFacts& device = current_device_facts();
  const auto run_step = [&](const AttentionStep& step) {
    AttentionLaunch dense{params, AttentionScratch::at(context.workspace, step.partials), step.items};
    dense.takes = step.takes;
    if (step.merge_blocks == 0) dense.scratch.num_partials = nullptr;
    if (step.items == step.blocks) dense.scratch.tickets = nullptr;
    if (step.clears) clear_counters(device, context);
    launch(device, dense, step, context.stream);
    if (step.merge_blocks > 0) merge_partials(device, {params, dense.scratch}, step.merge_blocks, context.stream);
  };
  const auto num_requests = params.q_indptr.data != nullptr ? std::optional(params.num_requests) : std::nullopt;
  const DenseRoute route =
      route_dense(shape_of(params, params.max_length(), num_requests, context), backend, Card(device, context.max_sms));
  run_step(route.first);
  if (route.second) run_step(*route.second);
}

void attend(Backend backend, const SparseParams& params, const Context& context) {
  backend = route_format(backend, params.format);
  const DeviceFacts& device = current_device_facts();
  const Card card(device, context.max_sms);
  AttentionShape shape = shape_of(params, params.lists[0].width + params.lists[1].width, std::nullopt, context);
  shape.extra_length = params.lists[1].width;
  shape.num_slots = std::int64_t{params.lists[0].cache.num_slots} + params.lists[1].cache.num_slots;
  for_sparse_slabs(shape, backend, card, resident_attention_clusters, [&](int first_row, const SparseRoute& route) {
    attend_slab(device, slab_of(params, first_row, route.rows), route, context);
  });
}

std::size_t attention_workspace_bytes(int num_sms) {
  return std::max(AttentionScratch::bytes(max_partials(num_sms)), UnpackedTokens::bytes(votes_part(0, 1)));
}

}  // namespace kvsieve::gpu

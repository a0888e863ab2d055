// The host side of group_kernel, for any GroupScorer.
#pragma once

#include <algorithm>

#include "common/cuda_device.h"
#include "common/launch.cuh"
#include "indexer/gpu/group_kernel.cuh"
#include "indexer/gpu/group_select.cuh"
#include "indexer/gpu/group_topk_sink.cuh"
#include "indexer/gpu/run.cuh"
#include "indexer/gpu/scores_sink.cuh"
#include "indexer/params.h"
#include "kvsieve/context.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

// Calls launched(num_rows) after each launch.
template <class Scorer, class Sink, class Launched>
void launch_groups(const DeviceFacts& device, const IndexerParams& indexer, const GroupCosts& costs,
                   const typename Sink::Params& sink, void* stream, Launched launched) {
  constexpr std::size_t kSharedBytes = sizeof(GroupKernelStorage<Scorer, Sink>);
  static_assert(kSharedBytes <= Scorer::kMaxSharedBytes);
  GroupKernelParams<Scorer, Sink> params{Scorer::make_params(indexer), indexer, {}, {}, costs, sink};
  const int max_rows = GroupCosts::max_launch_rows(indexer.max_length);
  for (int begin = 0; begin < indexer.num_rows; begin = params.rows.end) {
    // Launches of equal size, so that none is left with a few rows.
    const int left = indexer.num_rows - begin;
    const int num_rows = left / ((left - 1) / max_rows + 1);
    params.rows = {begin, begin + num_rows, sink.max_unscored_length()};
    params.costs.max_row_parts = max_row_parts(num_rows, max_blocks(device.num_sms));
    const int blocks = blocks_for(indexer, params.rows, sink.unscored_width(), device.num_sms);
    params.unscored = RowParts(num_rows, sink.unscored_width(), blocks);
    launch_dependent<group_kernel<Scorer, Sink>, kSharedBytes>(device, {blocks, Team::kThreads, kSharedBytes}, stream,
                                                               params);
    launched(num_rows);
  }
}

template <class Scorer>
void run_group_topk(const IndexerParams& indexer, const TopkParams& topk, const Context& context) {
  static_assert(shared_list_capacity(Scorer::kSpareBytes, kMaxK) >= min_stream_capacity(kMaxK));
  const DeviceFacts& device = current_device_facts();
  const GroupTopkParams sink{topk, GroupScratch(context.workspace, topk.k, max_blocks(device.num_sms)),
                             shared_list_capacity(Scorer::kSpareBytes, topk.k)};
  GroupCosts costs = Scorer::costs(indexer);
  costs.max_rows = std::min(costs.max_rows, sink.scratch.max_rows());
  costs.selects = true;
  costs.max_stored_cost = sink.scratch.max_stored_tiles();
  launch_groups<Scorer, GroupTopkSink>(device, indexer, costs, sink, context.stream, [&](int num_rows) {
    if (indexer.max_length <= topk.k) return;
    select_after_groups(device, indexer, topk, sink.scratch, num_rows, context.stream);
  });
}

template <class Scorer>
void run_group_scores(const IndexerParams& indexer, const ScoresParams& scores, const Context& context) {
  launch_groups<Scorer, ScoresSink<IndexerParams>>(current_device_facts(), indexer, Scorer::costs(indexer), {scores},
                                                   context.stream, [](int /*num_rows*/) {});
}

}  // namespace kvsieve::gpu

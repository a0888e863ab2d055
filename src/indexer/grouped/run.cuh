// The host side of grouped_kernel, for any GroupScorer.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "indexer/decode/run.cuh"
#include "indexer/gpu/scores_epilogue.cuh"
#include "indexer/grouped/kernel.cuh"
#include "indexer/grouped/select.cuh"
#include "indexer/grouped/topk_epilogue.cuh"
#include "indexer/params.h"
#include "kvsieve/context.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

template <class Scorer, class Share, class Epilogue>
void launch_groups(const DeviceFacts& device, GroupKernelParams<Scorer, Share, Epilogue>& params, RowRange rows,
                   void* stream) {
  constexpr std::size_t kSharedBytes = sizeof(GroupKernelStorage<Scorer, Share, Epilogue>);
  static_assert(kSharedBytes <= Scorer::kMaxSharedBytes);
  const int num_rows = rows.end - rows.begin;
  params.rows = {rows.begin, rows.end, params.epilogue.max_unscored_length()};
  params.costs.max_row_parts = max_row_parts(num_rows, max_blocks(device.num_sms));
  const int blocks = blocks_for(params.indexer, params.rows, params.epilogue.unscored_width(), device.num_sms);
  params.unscored = RowParts(num_rows, params.epilogue.unscored_width(), blocks);
  launch_dependent<grouped_kernel<Scorer, Share, Epilogue>, kSharedBytes>(
      device, {blocks, Team::kThreads, kSharedBytes}, stream, params);
}

// Calls launch(rows) for parts of equal size, so that none is left with a few rows.
template <class Launch>
void for_each_launch(const IndexerParams& indexer, Launch launch) {
  const int max_rows = GroupCosts::max_launch_rows(indexer.max_length);
  for (RowRange rows; rows.end < indexer.num_rows;) {
    const int left = indexer.num_rows - rows.end;
    rows = {rows.end, rows.end + left / ((left - 1) / max_rows + 1)};
    launch(rows);
  }
}

template <class Scorer, class Share>
GroupKernelParams<Scorer, Share, GroupTopkEpilogue> group_topk_params(const DeviceFacts& device,
                                                                      const IndexerParams& indexer,
                                                                      const TopkParams& topk, const Context& context) {
  static_assert(shared_list_capacity(Scorer::kSpareBytes, kMaxK) >= min_stream_capacity(kMaxK));
  const GroupTopkParams epilogue{topk, GroupScratch(context.workspace, topk.k, max_blocks(device.num_sms)),
                                 shared_list_capacity(Scorer::kSpareBytes, topk.k)};
  GroupCosts costs = Scorer::costs(indexer);
  costs.max_rows = std::min(costs.max_rows, epilogue.scratch.max_rows());
  costs.selects = true;
  costs.max_stored_cost = epilogue.scratch.max_stored_tiles();
  return {Scorer::make_params(indexer), indexer, {}, {}, costs, epilogue, {}};
}

template <class Scorer, class Share>
void launch_group_topk(const DeviceFacts& device, GroupKernelParams<Scorer, Share, GroupTopkEpilogue>& params,
                       RowRange rows, void* stream) {
  launch_groups(device, params, rows, stream);
  if (params.indexer.max_length <= params.epilogue.topk.k) return;
  select_after_groups(device, params.indexer, params.epilogue.topk, params.epilogue.scratch, rows.end - rows.begin,
                      stream);
}

template <class Scorer>
void run_group_topk(const IndexerParams& indexer, const TopkParams& topk, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  auto params = group_topk_params<Scorer, GroupShare>(device, indexer, topk, context);
  params.share = {indexer.may_be_decode()};
  for_each_launch(indexer, [&](RowRange rows) { launch_group_topk(device, params, rows, context.stream); });
}

template <class Scorer>
void run_group_scores(const IndexerParams& indexer, const ScoresParams& scores, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  GroupKernelParams<Scorer, GroupShare, ScoresEpilogue<IndexerParams>> params{
      Scorer::make_params(indexer), indexer, {}, {}, Scorer::costs(indexer), {scores}, {indexer.may_be_decode()}};
  for_each_launch(indexer, [&](RowRange rows) { launch_groups(device, params, rows, context.stream); });
}

}  // namespace kvsieve::gpu

// The host side of decode with prefix groups. The host cannot tell whether they are worth it, so it launches both ways:
// group_kernel decides, and indexer_kernel returns at once unless the rows were left to it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "indexer/gpu/prefix_schedule.cuh"
#include "indexer/gpu/run.cuh"
#include "indexer/gpu/run_groups.cuh"
#include "indexer/gpu/scratch.cuh"

namespace kvsieve::gpu {

template <class Scorer, class GroupScorer>
void run_prefix_topk(const IndexerParams& indexer, const TopkParams& topk, const PrefixGroups& groups,
                     Context context) {
  const DeviceFacts& device = current_device_facts();
  const int most_saved_tiles = (std::min(indexer.num_rows, kPrefixWindow) - 1) * tiles_of(indexer.expected_length);
  if (indexer.max_length <= topk.k || most_saved_tiles <= kMinSavedTilesPerBlock * max_blocks(device.num_sms)) {
    return run_topk<Scorer>(indexer, topk, context, {0, indexer.num_rows});
  }

  int* is_done = prefix_flag(context.workspace, topk.k, device.num_sms);
  auto params = group_topk_params<GroupScorer, PrefixShare>(device, indexer, topk, context);
  params.share = {groups, is_done};
  for (RowRange rows; rows.end < indexer.num_rows;) {
    rows = {rows.end, rows.end + std::min(indexer.num_rows - rows.end, kPrefixWindow)};
    launch_group_topk(device, params, rows, context.stream);
    run_topk<Scorer>(indexer, topk, context, rows, is_done);
    context.workspace_is_clean = true;
  }
}

}  // namespace kvsieve::gpu

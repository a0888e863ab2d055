// The host side of decode with prefix groups. The host cannot tell whether they are worth it, so it launches both ways:
// grouped_kernel decides, and decode_kernel returns at once unless the rows were left to it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "indexer/decode/run.cuh"
#include "indexer/gpu/scratch.cuh"
#include "indexer/grouped/prefix_schedule.cuh"
#include "indexer/grouped/run.cuh"

namespace kvsieve::gpu {

// Whether they would gain enough if all rows shared all keys. Launching both ways takes time even if they are not used,
// so this asks for twice as much as the kernel does.
inline bool prefixes_may_pay(const IndexerParams& indexer, const TopkParams& topk) {
  const int rows = std::min(indexer.num_rows, kPrefixWindow);
  const int tiles = tiles_of(indexer.expected_length);
  const int gain = prefix_gain((rows - ceil_div(rows, kMaxGroupRows)) * tiles, rows * tiles);
  return indexer.max_length > topk.k && gain > 2 * min_prefix_gain(max_blocks(current_device_facts().num_sms));
}

template <class Scorer, class GroupScorer>
void run_prefix_topk(const IndexerParams& indexer, const TopkParams& topk, const PrefixGroups& groups,
                     Context context) {
  const DeviceFacts& device = current_device_facts();
  int* is_done = prefix_flag(context.workspace, topk.k, device.num_sms);
  auto params = group_topk_params<GroupScorer, PrefixShare>(device, indexer, topk, context);
  params.share = {groups, is_done};
  for (RowRange rows; rows.end < indexer.num_rows;) {
    rows = {rows.end, rows.end + std::min(indexer.num_rows - rows.end, kPrefixWindow)};
    launch_group_topk(device, params, rows, context.stream);
    run_topk<Scorer>(indexer, topk, context, rows, {is_done});
    context.workspace_is_clean = true;
  }
}

}  // namespace kvsieve::gpu

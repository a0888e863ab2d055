// The host side of decode_kernel, for any Scorer.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "indexer/decode/kernel.cuh"
#include "indexer/decode/topk_epilogue.cuh"
#include "indexer/gpu/scores_epilogue.cuh"
#include "indexer/gpu/scratch.cuh"
#include "indexer/params.h"
#include "kvsieve/context.h"
#include "select/counters.cuh"

namespace kvsieve::gpu {

// Fewer blocks start and end sooner when the rows cannot fill the card. Any number gives the same result.
inline int blocks_for(const IndexerParams& indexer, const LaunchRows& rows, std::int64_t unscored_width, int num_sms) {
  constexpr std::int64_t kOutputsPerBlock = 512;
  const std::int64_t num_rows = rows.end - rows.begin;
  const std::int64_t scoring = num_rows * scored_tiles(rows, indexer.expected_length);
  const std::int64_t unscored = num_rows * ceil_div(unscored_width, kOutputsPerBlock);
  return static_cast<int>(std::clamp<std::int64_t>(scoring + unscored, 1, max_blocks(num_sms)));
}

template <class Scorer, class Epilogue>
void launch_rows(const DeviceFacts& device, const IndexerParams& indexer, const typename Epilogue::Params& epilogue,
                 std::size_t extra_shared_bytes, void* stream, RowRange rows, Yielding yielding = {}) {
  KernelParams<Scorer, Epilogue> params{Scorer::make_params(indexer), indexer, {}, yielding, {}, epilogue};
  for (int begin = rows.begin; begin < rows.end; begin = params.rows.end) {
    const int num_rows = std::min(rows.end - begin, kMaxLaunchRows);
    params.rows = {begin, begin + num_rows, epilogue.max_unscored_length()};
    const int blocks = blocks_for(indexer, params.rows, epilogue.unscored_width(), device.num_sms);
    params.unscored = RowParts(num_rows, epilogue.unscored_width(), blocks);

    const LaunchShape shape{blocks, Scorer::kThreads, KernelStorage<Scorer, Epilogue>::bytes() + extra_shared_bytes};
    launch_dependent<decode_kernel<Scorer, Epilogue>, Scorer::kMaxSharedBytes>(device, shape, stream, params);
  }
}

template <class Scorer>
void run_topk(const IndexerParams& indexer, const TopkParams& topk, const Context& context, RowRange rows,
              Yielding yielding = {}) {
  using SharedEpilogue = TopkEpilogue<ListMemory::kShared>;
  const DeviceFacts& device = current_device_facts();
  const TopkEpilogueParams epilogue =
      plan_topk_epilogue(topk, context.workspace, device.num_sms,
                         Scorer::kMaxSharedBytes - KernelStorage<Scorer, SharedEpilogue>::bytes());

  // A table that is too short for any row to be scored leaves the counters unused.
  if (!context.workspace_is_clean && indexer.max_length > epilogue.max_unscored_length())
    clear_counters(device, context);

  if (epilogue.global_lists == nullptr) {
    launch_rows<Scorer, SharedEpilogue>(device, indexer, epilogue, candidate_list_bytes(epilogue.list_capacity, topk.k),
                                        context.stream, rows, yielding);
  } else {
    launch_rows<Scorer, TopkEpilogue<ListMemory::kGlobal>>(device, indexer, epilogue, 0, context.stream, rows,
                                                           yielding);
  }
}

template <class Scorer>
void run_scores(const IndexerParams& indexer, const ScoresParams& scores, const Context& context,
                Yielding yielding = {}) {
  launch_rows<Scorer, ScoresEpilogue<PagedParams>>(current_device_facts(), indexer, {scores}, 0, context.stream,
                                                   {0, indexer.num_rows}, yielding);
}

}  // namespace kvsieve::gpu

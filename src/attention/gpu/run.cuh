// Launches an attention kernel, and what must come before and after it.
//
// Storage is the kernel's shared memory, with kThreads, kTileQueries and kTileKeys, which pieces are multiples of.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "attention/gpu/dense_schedule.cuh"
#include "attention/gpu/halves.cuh"
#include "attention/gpu/merge.cuh"
#include "attention/gpu/scratch.cuh"
#include "attention/gpu/sparse_schedule.cuh"
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "kvsieve/context.h"
#include "select/counters.cuh"

namespace kvsieve::gpu {

// Shorter rows gain less from a split than the merge costs.
inline constexpr int kMinSplitLength = 192;

// The kernel takes `more` after the launch.
template <auto kKernel, class Storage, class... More>
void run_dense(const AttentionParams& params, const Context& context, const More&... more) {
  const DeviceFacts& device = current_device_facts();
  const bool may_split =
      !params.batch_invariant && params.max_length() > kMinSplitLength && params.num_requests <= kMaxSplitRequests;
  const std::int64_t max_pieces = may_split ? ceil_div(params.max_length(), Storage::kTileKeys) : 1;
  const std::int64_t whole_items = RequestCut<Storage::kTileQueries, Storage::kTileKeys>::max_whole_items(params);
  const std::int64_t capacity = std::min<std::int64_t>(max_pieces * params.num_rows * params.num_heads,
                                                       AttentionScratch::max_capacity(device.num_sms));

  AttentionLaunch launch{params, AttentionScratch::at(context.workspace, static_cast<int>(capacity)),
                         static_cast<int>(std::min(whole_items * max_pieces, whole_items + 8 * device.num_sms))};
  const int blocks = std::min(launch.max_items, device.num_sms);
  if (!may_split) launch.scratch.num_partials = nullptr;
  if (launch.max_items == blocks) {
    launch.scratch.tickets = nullptr;
  } else if (!context.workspace_is_clean) {
    clear_counters(device, context);
  }
  launch_dependent<kKernel, sizeof(Storage)>(device, {blocks, Storage::kThreads, sizeof(Storage)}, context.stream,
                                             launch, more...);
  if (may_split) merge_partials(device, {params, launch.scratch}, context.stream);
}

// The pieces of each row that finish soonest.
template <class Storage>
int sparse_pieces(const SparseParams& params, int whole_items, int num_sms) {
  constexpr int kMaxRounds = 4;
  constexpr int kItemKeys = 192;  // to start and end an item takes as long as this many keys
  const int length = params.lists[0].width + params.lists[1].width;
  if (params.batch_invariant || length <= kMinSplitLength) return 1;
  const int tiles = ceil_div(length, Storage::kTileKeys);
  const int most = std::min(tiles, AttentionScratch::max_capacity(num_sms) / (params.num_rows * params.num_heads));
  const auto time = [&](int pieces) {
    const std::int64_t each = ceil_div(tiles, pieces) * Storage::kTileKeys + kItemKeys;
    return ceil_div(whole_items * pieces, num_sms) * each + (pieces > 1 ? kItemKeys : 0);
  };
  int best = 1;
  for (int rounds = 1; rounds <= kMaxRounds; ++rounds) {
    const int fitting = std::max(std::min(rounds * num_sms / whole_items, most), 1);
    const int pieces = ceil_div(tiles, ceil_div(tiles, fitting));  // as few as are that short
    if (time(pieces) < time(best)) best = pieces;
  }
  return best;
}

template <auto kKernel, class Storage, class... More>
void run_sparse(const SparseParams& params, const Context& context, const More&... more) {
  const DeviceFacts& device = current_device_facts();
  const int query_tiles = ceil_div<int>(params.num_heads, Storage::kTileQueries);
  const int whole_items = params.num_rows * query_tiles;
  const int pieces = sparse_pieces<Storage>(params, whole_items, device.num_sms);
  const int capacity = pieces > 1 ? params.num_rows * params.num_heads * pieces : 0;
  const SparseLaunch launch{params, AttentionScratch::at(context.workspace, capacity), whole_items * pieces,
                            query_tiles, pieces};
  const int blocks = std::min(launch.num_items, device.num_sms);
  launch_dependent<kKernel, sizeof(Storage)>(device, {blocks, Storage::kThreads, sizeof(Storage)}, context.stream,
                                             launch, more...);
  if (pieces > 1) merge_partials(device, {params, launch.scratch, pieces}, context.stream);
}

template <TokenFormat kFormat>
using FormatConstant = std::integral_constant<TokenFormat, kFormat>;

// Calls call(Half{}, FormatConstant{}).
template <class Call>
void with_half_and_format(const QueryParams& params, Call call) {
  if (params.format == TokenFormat::kV32) return call(__nv_bfloat16{}, FormatConstant<TokenFormat::kV32>{});
  if (params.format == TokenFormat::kV4) return call(__nv_bfloat16{}, FormatConstant<TokenFormat::kV4>{});
  with_half(params, [&](auto half) { call(half, FormatConstant<TokenFormat::kHalves>{}); });
}

}  // namespace kvsieve::gpu

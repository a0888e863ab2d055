// Launches an attention kernel, and what must come before and after it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "attention/gpu/merge.cuh"
#include "attention/gpu/schedule.cuh"
#include "attention/gpu/scratch.cuh"
#include "common/cuda_device.h"
#include "common/launch.cuh"
#include "kvsieve/context.h"
#include "select/counters.cuh"

namespace kvsieve::gpu {

// Shorter rows gain less from a split than the merge costs.
inline constexpr int kMinSplitLength = 192;

// Storage: the kernel's shared memory, with kThreads, kTileKeys and a `schedule`. The kernel takes `more` after the
// launch.
template <auto kKernel, class Storage, class... More>
void run_attention(const AttentionParams& params, const Context& context, const More&... more) {
  const DeviceFacts& device = current_device_facts();
  const bool may_split =
      !params.batch_invariant && params.max_length() > kMinSplitLength && params.num_requests <= kMaxSplitRequests;
  const std::int64_t max_pieces = may_split ? ceil_div(params.max_length(), Storage::kTileKeys) : 1;
  const std::int64_t whole_items = decltype(Storage::schedule)::Cut::max_whole_items(params);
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
  if (may_split) merge_partials(device, launch, context.stream);
}

}  // namespace kvsieve::gpu

// Launches one of attention's kernels.
#pragma once

#include <type_traits>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/kernels.h"
#include "cuda/launch.cuh"

namespace kvsieve::gpu {

// Storage is the kernel's shared memory.
template <AttentionKernel kWhich, auto kKernel, class Storage, class... Args>
void launch_attention(const DeviceFacts& device, const AttentionStep& step, void* stream, const Args&... args) {
  static_assert(tile_of(kWhich) == ItemTile{Storage::kTileQueries, Storage::kTileKeys});
  launch_dependent<kKernel, sizeof(Storage)>(device, {step.blocks, Storage::kThreads, sizeof(Storage)}, stream,
                                             args...);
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

// Launches one of attention's kernels.
#pragma once

#include <type_traits>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/kernels.h"
#include "attention/gpu/widening.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::gpu {

// Storage is the kernel's shared memory.
template <AttentionKernel kWhich, auto kKernel, class Storage, class... Args>
void launch_attention(const DeviceFacts& device, const AttentionStep& step, void* stream, const Args&... args) {
  static_assert(tile_of(kWhich) == ItemTile{Storage::kTileQueries, Storage::kTileKeys});
  const int cluster_blocks = is_clustered(kWhich) || (is_sliced(kWhich) && step.pieces > 1) ? step.pieces : 0;
  launch_dependent<kKernel, sizeof(Storage)>(device, {step.blocks, Storage::kThreads, sizeof(Storage), cluster_blocks},
                                             stream, args...);
}

// Calls call(Half{}, Format{}), if the format meets its constraint. Packed tokens go with bfloat16 queries.
template <class Params, class Call>
void with_half_and_format(const Params& params, Call call) {
  TokenFormats::with(params.format, [&]<class Format>(Format format) {
    static_assert(Format::kPlainValues == 64 || (Format::kIsPacked && Format::kPlainValues == 0),
                  "16 for each of 4 warps");
    if constexpr (WidenedToken<Format>) {
      static_assert(Fp4Token<Format> || Fp8Token<Format>);
      if constexpr (!std::is_base_of_v<AttentionParams, Params>) {
        if constexpr (std::is_invocable_v<Call, __nv_bfloat16, WidenedKeys>) call(__nv_bfloat16{}, WidenedKeys{});
      }
    } else if constexpr (!std::is_invocable_v<Call, __nv_bfloat16, Format>) {
      return;
    } else if constexpr (Format::kIsPacked) {
      // The tokens that all three kernels are written for.
      using Scale = typename Format::Scale;
      static_assert(std::is_same_v<typename Format::Code, E4m3>);
      static_assert((std::is_same_v<Scale, Float32Scale> && Format::kValuesPerScale == 128) ||
                    (std::is_same_v<Scale, Ue8m0Scale> && Format::kValuesPerScale == 64));
      static_assert(!Format::kRestIsApart || Format::kRestBytes <= 16);
      static_assert(Format::kRestBytes == 8 || Format::kRestBytes % 16 == 0);
      call(__nv_bfloat16{}, format);
    } else {
      with_half(params, [&](auto half) { call(half, format); });
    }
  });
}

}  // namespace kvsieve::gpu

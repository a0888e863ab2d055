// Unpacks the packed tokens that a call's rows pick from, if they are few enough, so that the wide kernel can read
// them.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/lane_slots.cuh"
#include "attention/gpu/widening.cuh"
#include "cuda/launch.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kRunSlots = UnpackedTokens::kRunSlots;

// A block collects its marks in shared memory, since all rows pick from the same few runs.
__global__ void __launch_bounds__(Team::kThreads) mark_runs_kernel(const __grid_constant__ UnpackedLaunch params) {
  __shared__ std::uint32_t marks[UnpackedTokens::kMaxRuns / 32];
  const int words = params.unpacked.mark_words();
  for (int word = Team::thread(); word < words; word += Team::kThreads) marks[word] = 0;
  Team::sync();
  wait_for_earlier_kernels(params);
#pragma unroll 1
  for (int which = 0; which < 2; ++which) {
#pragma unroll 1
    for (int row = Warp::index() * gridDim.x + blockIdx.x; row < params.num_rows; row += gridDim.x * Team::kWarps) {
#pragma unroll 1
      for (int first = Warp::lane() * LaneSlots::kCount; first < params.lists[which].width;
           first += Warp::kThreads * LaneSlots::kCount) {
        const LaneSlots slots(params, which, row, first);
#pragma unroll
        for (const std::uint32_t key : slots.keys) {
          if (key == Unions::kNoKey) continue;
          const unsigned run = (key & ~Unions::kExtra) / kRunSlots + which * params.unpacked.first_extra_run;
          atomicOr(marks + run / 32, 1U << run % 32);
        }
      }
    }
  }
  Team::sync();
  for (int word = Team::thread(); word < words; word += Team::kThreads) {
    if (marks[word] != 0) atomicOr(params.unpacked.marks + word, marks[word]);
  }
}

// Eight values of a token, from `first` on.
template <class Format>
__device__ __forceinline__ uint4 unpack(const TokenCache& cache, int slot, int first) {
  const auto part = [&](const Vectors<const std::uint16_t>& vectors) {
    return reinterpret_cast<const std::uint8_t*>(
        vectors.at(cache.page_size.quotient(slot), cache.page_size.remainder(slot)));
  };
  if (first >= Format::kCodes)
    return *reinterpret_cast<const uint4*>(part(cache.values) + Format::kPlainByte + 2 * (first - Format::kCodes));
  const float scale = Format::scale_of(part(cache.rest), first);
  if constexpr (Fp4Token<Format>) {
    const auto codes = load_as<std::uint32_t>(part(cache.values) + first / 2);
    const auto pair = [&](int i) {
      return pack_pair<__nv_bfloat16>(E2m1::to_float(codes >> 8 * i) * scale,
                                      E2m1::to_float(codes >> (8 * i + 4)) * scale);
    };
    return {pair(0), pair(1), pair(2), pair(3)};
  }
  const uint2 codes = *reinterpret_cast<const uint2*>(part(cache.values) + first);
  const auto scaled = [&](std::uint32_t pair) {
    const float2 values = __half22float2(reinterpret_cast<const __half2&>(pair));
    return pack_pair<__nv_bfloat16>(values.x * scale, values.y * scale);
  };
  const uint2 low = widen_e4m3(codes.x);
  const uint2 high = widen_e4m3(codes.y);
  return {scaled(low.x), scaled(low.y), scaled(high.x), scaled(high.y)};
}

// By a team. A run that passes the cache's end repeats its last token.
template <class Format>
__device__ __forceinline__ void unpack_run(const TokenCache& cache, int first_slot, std::uint16_t* target) {
  constexpr int kPieces = Format::kValues / 8;
  uint4 pieces[kRunSlots * kPieces / Team::kThreads];
  static_assert(kRunSlots * kPieces % Team::kThreads == 0);
#pragma unroll
  for (unsigned i = Team::thread(); uint4& piece : pieces) {
    piece = unpack<Format>(cache, lesser<int>(first_slot + i / kPieces, cache.num_slots - 1), i % kPieces * 8);
    i += Team::kThreads;
  }
#pragma unroll
  for (unsigned i = Team::thread(); const uint4& piece : pieces) {
    reinterpret_cast<uint4*>(target + i / kPieces * UnpackedTokens::kTokenValues)[i % kPieces] = piece;
    i += Team::kThreads;
  }
}

// Every block counts all marked runs, and takes its turns among them.
template <class Format>
__global__ void __launch_bounds__(Team::kThreads)
    unpack_kernel(const __grid_constant__ UnpackedLaunch params, int most_runs) {
  __shared__ Team::ScanStorage scan_storage;
  __shared__ int own_runs[UnpackedTokens::kMaxUnpackedRuns];
  const UnpackedTokens& unpacked = params.unpacked;
  const int words = unpacked.mark_words();
  wait_for_earlier_kernels(params);

  int count = 0;
  for (int word = Team::thread(); word < words; word += Team::kThreads) count += __popc(unpacked.marks[word]);
  const Team::Scan scan = Team::exclusive_sum(scan_storage, count);
  if (blockIdx.x == 0 && Team::thread() == 0) *params.votes.values = scan.total <= most_runs ? 1 : 0;
  if (scan.total > most_runs) return;

  unsigned place = scan.before;
  for (int word = Team::thread(); word < words; word += Team::kThreads) {
    for (unsigned marks = unpacked.marks[word]; marks != 0; marks &= marks - 1, ++place) {
      if (place % gridDim.x != blockIdx.x) continue;
      const int run = word * 32 + __ffs(static_cast<int>(marks)) - 1;
      own_runs[place / gridDim.x] = run;
      unpacked.places[run] = static_cast<int>(place);
    }
  }
  Team::sync();

  for (int own = 0; own * gridDim.x + blockIdx.x < scan.total; ++own) {
    const bool is_extra = own_runs[own] >= unpacked.first_extra_run;
    const TokenCache& cache = params.lists[is_extra ? 1 : 0].cache;
    const int first_slot = (own_runs[own] - (is_extra ? unpacked.first_extra_run : 0)) * kRunSlots;
    std::uint16_t* target = unpacked.tokens + (own * gridDim.x + blockIdx.x) * kRunSlots * UnpackedTokens::kTokenValues;
    if constexpr (kWidens<Format>) {
      // The cache tells where a token's scales are, so one format stands for both arrangements.
      holds_fp4(params, is_extra) ? unpack_run<V41Fp4Token>(cache, first_slot, target)
                                  : unpack_run<V41Token>(cache, first_slot, target);
    } else {
      unpack_run<Format>(cache, first_slot, target);
    }
  }
}

}  // namespace

void unpack_tokens(const DeviceFacts& device, const UnpackedLaunch& params, const UnpackingStep& step, void* stream) {
  check(cudaMemsetAsync(params.unpacked.marks, 0, sizeof(std::uint32_t) * params.unpacked.mark_words(),
                        static_cast<cudaStream_t>(stream)),
        "clearing the marks of tokens");
  launch_dependent<mark_runs_kernel>(device, {step.blocks, Team::kThreads}, stream, params);
  TokenFormats::with(params.format, [&]<PackedToken Format>(Format) {
    using Keys = std::conditional_t<WidenedToken<Format>, WidenedKeys, Format>;
    if constexpr (HopperToken<Format> || WidenedToken<Format>)
      launch_dependent<unpack_kernel<Keys>>(device, {step.blocks, Team::kThreads}, stream, params, step.most_runs);
  });
}

}  // namespace kvsieve::gpu

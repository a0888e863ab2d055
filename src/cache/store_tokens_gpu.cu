// store_mla_tokens on sm_80 and later: a warp quantises a token, in runs of 128 adjacent values.
#include "cache/backends.h"
#include "cuda/launch.cuh"
#include "formats/quantise_gpu.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kTokensPerBlock = 4;
constexpr int kValuesPerLane = 4;
constexpr int kRunValues = kLanes * kValuesPerLane;

// The host's conversion, since the device's own gives another NaN.
__device__ std::uint32_t bfloat16_pair(const float* values) {
  return float_to_bfloat16(values[0]) | std::uint32_t{float_to_bfloat16(values[1])} << 16;
}

template <DType kType, int kCount>
__device__ void load(const TokenValues& source, std::int64_t token, int first, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = widen<kType>(static_cast<const Element<kType>*>(source.data)[source.index(token, first + i)]);
  }
}

template <class Format, DType kType>
__global__ void __launch_bounds__(kTokensPerBlock* kLanes) store_tokens_kernel(const StoreTokensParams params) {
  constexpr int kRuns = Format::kLatentValues / kRunValues;
  constexpr int kPaddingBytes = Format::kScaleBytes - Format::kUsedScaleBytes;
  static_assert((!Format::kHasRope || Format::kRopeValues == 2 * kLanes) && kPaddingBytes <= kLanes);
  const std::int64_t index = std::int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kLanes;
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  wait_for_earlier_kernels();
  if (index >= params.num_tokens) return;

  // Every load is issued before the slot is looked at, so that they make one trip to memory.
  const RawIndex slot = params.slots.raw(static_cast<int>(index));
  float latent[kRuns][kValuesPerLane];
  float rope[2] = {};
#pragma unroll
  for (int run = 0; run < kRuns; ++run)
    load<kType>(params.latent, index, run * kRunValues + lane * kValuesPerLane, latent[run]);
  if (Format::kHasRope) load<kType>(params.rope, index, 2 * lane, rope);

  // A warp's lanes share their slot, so they leave together.
  if (!slot.below(params.cache.num_slots)) return;
  const CodePlace place = params.cache.place(slot.low);
  auto* const plain = reinterpret_cast<std::uint32_t*>(place.codes + Format::kPlainByte);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const int first = run * kRunValues + lane * kValuesPerLane;
    store_codes<Format>(latent[run], first, params.rounding, place);
    if (first >= Format::kCodes)
      store_as(plain + (first - Format::kCodes) / 2, uint2{bfloat16_pair(latent[run]), bfloat16_pair(latent[run] + 2)});
  }
  if (lane < kPaddingBytes) place.scales[Format::kUsedScaleBytes + lane] = 0;
  if (Format::kHasRope) plain[lane] = bfloat16_pair(rope);
}

}  // namespace

void store_mla_tokens(const StoreTokensParams& params, const Context& context) {
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.num_tokens, kTokensPerBlock));
  const LaunchShape shape{blocks, kTokensPerBlock * kLanes};
  TokenFormats::with(params.cache.format, [&]<PackedToken Format>(Format) {
    with_float_type(params.dtype, [&]<DType kType>() {
      launch_dependent<store_tokens_kernel<Format, kType>>(current_device_facts(), shape, context.stream, params);
    });
  });
}

}  // namespace kvsieve::gpu

// store_mla_tokens on sm_80 and later: a warp quantises a token, in runs of 128 adjacent values.
#include "cache/backends.h"
#include "cuda/launch.cuh"
#include "formats/key_scale.h"
#include "formats/quantise_gpu.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kTokensPerBlock = 4;
constexpr int kRunValues = kLanes * kValuesPerLane;
constexpr int kRuns = kLatentDim / kRunValues;

// A lane's part of a token.
struct LaneToken {
  LaneValues latent[kRuns];
  float rope[2];  // for V3.2
};

// The host's conversion, since the device's own gives another NaN.
__device__ std::uint32_t bfloat16_pair(const float* values) {
  return float_to_bfloat16(values[0]) | std::uint32_t{float_to_bfloat16(values[1])} << 16;
}

template <class Value, int kCount>
__device__ void load(const TokenValues& source, std::int64_t token, int first, float (&values)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] = static_cast<float>(static_cast<const Value*>(source.data)[source.index(token, first + i)]);
  }
}

__device__ void store_v32(const LaneToken& token, int lane, ScaleRounding rounding, std::uint8_t* bytes) {
  static_assert(V32Token::kValuesPerScale == kRunValues && kRopeDim == 2 * kLanes);
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const float scale = key_scale(group_amax_bits<kRunValues>(token.latent[run]), rounding);
    reinterpret_cast<std::uint32_t*>(bytes)[run * kLanes + lane] = encode_e4m3(token.latent[run], scale);
    if (lane == 0) reinterpret_cast<float*>(bytes + V32Token::kScalesOffset)[run] = scale;
  }
  reinterpret_cast<std::uint32_t*>(bytes + V32Token::kRopeOffset)[lane] = bfloat16_pair(token.rope);
}

// The last group stays in bfloat16, and the padding takes the place of its scale.
__device__ void store_v4(const LaneToken& token, int lane, std::uint8_t* bytes, std::uint8_t* scales) {
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    const LaneValues& values = token.latent[run];
    const float scale = key_scale(group_amax_bits<V4Token::kValuesPerScale>(values), ScaleRounding::kUpToPowerOfTwo);
    const int first = run * kRunValues + lane * kValuesPerLane;
    const bool is_fp8 = first < V4Token::kFp8Values;
    if (is_fp8) {
      *reinterpret_cast<std::uint32_t*>(bytes + first) = encode_e4m3(values, scale);
    } else {
      std::uint8_t* const halves = bytes + V4Token::kFp8Values + 2 * (first - V4Token::kFp8Values);
      *reinterpret_cast<uint2*>(halves) = {bfloat16_pair(values), bfloat16_pair(values + 2)};
    }
    if (first % V4Token::kValuesPerScale == 0)
      scales[first / V4Token::kValuesPerScale] = is_fp8 ? scale_byte(scale) : 0;
  }
}

template <class Value>
__global__ void __launch_bounds__(kTokensPerBlock* kLanes) store_tokens_kernel(const StoreTokensParams params) {
  const PackedCache& cache = params.cache;
  const std::int64_t index = std::int64_t{blockIdx.x} * kTokensPerBlock + threadIdx.x / kLanes;
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  wait_for_earlier_kernels();
  if (index >= params.num_tokens) return;

  // Every load is issued before the slot is looked at, so that they make one trip to memory.
  const RawIndex slot = params.slots.raw(static_cast<int>(index));
  LaneToken token{};
#pragma unroll
  for (int run = 0; run < kRuns; ++run) {
    load<Value>(params.latent, index, run * kRunValues + lane * kValuesPerLane, token.latent[run]);
  }
  if (cache.format == TokenFormat::kV32) load<Value>(params.rope, index, 2 * lane, token.rope);

  // A warp's lanes share their slot, so they leave together.
  if (!slot.below(cache.num_slots)) return;
  std::uint8_t* const bytes = cache.values_of(slot.low);
  if (cache.format == TokenFormat::kV4) return store_v4(token, lane, bytes, cache.rest_of(slot.low));
  store_v32(token, lane, params.rounding, bytes);
}

}  // namespace

void store_mla_tokens(const StoreTokensParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.num_tokens, kTokensPerBlock));
  const LaunchShape shape{blocks, kTokensPerBlock * kLanes};
  if (params.dtype == DType::kFloat32) {
    return launch_dependent<store_tokens_kernel<float>>(device, shape, context.stream, params);
  }
  if (params.dtype == DType::kFloat16) {
    return launch_dependent<store_tokens_kernel<__half>>(device, shape, context.stream, params);
  }
  launch_dependent<store_tokens_kernel<__nv_bfloat16>>(device, shape, context.stream, params);
}

}  // namespace kvsieve::gpu

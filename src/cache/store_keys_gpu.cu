// store_keys on sm_80 and later: a warp quantises a key, four adjacent values to a lane.
#include "cache/backends.h"
#include "cuda/launch.cuh"
#include "formats/key_scale.h"
#include "formats/quantise_gpu.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kKeysPerBlock = 8;
static_assert(kHeadDim == kLanes * kValuesPerLane);

__device__ void store_fp8(const StoreParams& params, int slot, int lane, const LaneValues& values) {
  constexpr int kLanesPerChunk = kChunkBytes / kValuesPerLane;
  const float scale = key_scale(group_amax_bits<kHeadDim>(values), params.rounding);
  std::uint8_t* const chunk = params.cache.values(slot) + lane / kLanesPerChunk * params.cache.chunk_stride();
  reinterpret_cast<std::uint32_t*>(chunk)[lane % kLanesPerChunk] = encode_e4m3(values, scale);
  if (lane == 0) *params.cache.scale(slot) = scale;
}

__device__ void store_fp4(const PagedCache& cache, int slot, int lane, const LaneValues& values) {
  constexpr int kLanesPerGroup = kFp4ValuesPerScale / kValuesPerLane;
  const GroupScale scale(group_amax_bits<kFp4ValuesPerScale>(values));
  reinterpret_cast<uchar2*>(cache.values(slot))[lane] = {scale.encode(values[0], values[1]),
                                                         scale.encode(values[2], values[3])};
  if (lane % kLanesPerGroup == 0)
    reinterpret_cast<std::uint8_t*>(cache.scale(slot))[lane / kLanesPerGroup] = scale.byte();
}

template <class Value>
__global__ void __launch_bounds__(kKeysPerBlock* kLanes) store_keys_kernel(const StoreParams params) {
  // A warp's lanes share their key and slot, so they leave together.
  const std::int64_t key = std::int64_t{blockIdx.x} * kKeysPerBlock + threadIdx.x / kLanes;
  if (key >= params.num_keys) return;
  const int slot = params.slot(key);
  if (slot < 0) return;

  const int lane = static_cast<int>(threadIdx.x % kLanes);
  const Value* const source = static_cast<const Value*>(params.keys) + key * params.key_stride;
  LaneValues values;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) {
    values[i] = static_cast<float>(source[(lane * kValuesPerLane + i) * params.value_stride]);
  }

  if (params.cache.format == KeyFormat::kFp4) return store_fp4(params.cache, slot, lane, values);
  store_fp8(params, slot, lane, values);
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  auto* kernel = store_keys_kernel<float>;
  if (params.keys_dtype == DType::kFloat16) kernel = store_keys_kernel<__half>;
  if (params.keys_dtype == DType::kBFloat16) kernel = store_keys_kernel<__nv_bfloat16>;

  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.num_keys, kKeysPerBlock));
  launch_in_order(kernel, {blocks, kKeysPerBlock * kLanes}, context.stream, params);
}

}  // namespace kvsieve::gpu

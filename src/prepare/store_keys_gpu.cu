// store_keys on sm_80 and later: a warp quantises a key, four adjacent values to a lane.
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include "common/cuda_device.h"
#include "prepare/backends.h"
#include "prepare/key_scale.h"

namespace kvsieve::gpu {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr int kKeysPerBlock = 8;
constexpr int kValuesPerLane = kHeadDim / kLanes;

// In both, `amax_bits` is that of the lane's own values.
__device__ void store_fp8(const StoreParams& params, int slot, int lane, const float (&values)[kValuesPerLane],
                          std::uint32_t amax_bits) {
  constexpr int kLanesPerChunk = kChunkBytes / kValuesPerLane;
  const float scale = key_scale(__reduce_max_sync(kAllLanes, amax_bits), params.rounding);
  std::uint32_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) {
    bytes |= std::uint32_t{__nv_cvt_float_to_fp8(values[i] / scale, __NV_SATFINITE, __NV_E4M3)} << (8 * i);
  }
  std::uint8_t* const chunk = params.cache.values(slot) + lane / kLanesPerChunk * params.cache.chunk_stride();
  reinterpret_cast<std::uint32_t*>(chunk)[lane % kLanesPerChunk] = bytes;
  if (lane == 0) *params.cache.scale(slot) = scale;
}

__device__ void store_fp4(const PagedCache& cache, int slot, int lane, const float (&values)[kValuesPerLane],
                          std::uint32_t amax_bits) {
  constexpr int kLanesPerGroup = kFp4GroupValues / kValuesPerLane;
#pragma unroll
  for (int distance = 1; distance < kLanesPerGroup; distance *= 2) {
    amax_bits = greater(amax_bits, __shfl_xor_sync(kAllLanes, amax_bits, distance));
  }
  const GroupScale scale(amax_bits);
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
  float values[kValuesPerLane];
  std::uint32_t amax_bits = 0;
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) {
    values[i] = static_cast<float>(source[(lane * kValuesPerLane + i) * params.value_stride]);
    amax_bits = greater(amax_bits, magnitude_bits(values[i]));
  }

  if (params.cache.format == KeyFormat::kFp4) return store_fp4(params.cache, slot, lane, values, amax_bits);
  store_fp8(params, slot, lane, values, amax_bits);
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  auto* kernel = store_keys_kernel<float>;
  if (params.keys_dtype == DType::kFloat16) kernel = store_keys_kernel<__half>;
  if (params.keys_dtype == DType::kBFloat16) kernel = store_keys_kernel<__nv_bfloat16>;

  const auto blocks = static_cast<unsigned>(ceil_div<std::int64_t>(params.num_keys, kKeysPerBlock));
  kernel<<<blocks, kKeysPerBlock * kLanes, 0, static_cast<cudaStream_t>(context.stream)>>>(params);
  check(cudaGetLastError(), "the launch of store_keys");
}

}  // namespace kvsieve::gpu

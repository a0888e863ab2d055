// store_keys on sm_80 and later: a warp quantises a key.
#include "cache/backends.h"
#include "cuda/launch.cuh"
#include "formats/quantise_gpu.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kKeysPerBlock = 8;

template <class Format, DType kType>
__global__ void __launch_bounds__(kKeysPerBlock* kLanes) store_keys_kernel(const StoreParams params) {
  constexpr int kValuesPerLane = Format::kDim / kLanes;
  // A warp's lanes share their key and slot, so they leave together.
  const std::int64_t key = std::int64_t{blockIdx.x} * kKeysPerBlock + threadIdx.x / kLanes;
  if (key >= params.num_keys) return;
  const int slot = params.slot(key);
  if (slot < 0) return;

  const unsigned first = threadIdx.x % kLanes * kValuesPerLane;
  const auto* const source = static_cast<const Element<kType>*>(params.keys) + key * params.key_stride;
  float values[kValuesPerLane];
#pragma unroll
  for (int i = 0; i < kValuesPerLane; ++i) values[i] = widen<kType>(source[(first + i) * params.value_stride]);
  store_codes<Format>(values, first, params.rounding, params.cache.place(slot));
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.num_keys, kKeysPerBlock));
  KeyFormats::with(params.cache.format, [&]<StoredKey Format>(Format) {
    with_float_type(params.keys_dtype, [&]<DType kType>() {
      launch_in_order(store_keys_kernel<Format, kType>, {blocks, kKeysPerBlock * kLanes}, context.stream, params);
    });
  });
}

}  // namespace kvsieve::gpu

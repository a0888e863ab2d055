// store_keys on the CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "common/fp8.h"
#include "common/threads.h"
#include "prepare/backends.h"
#include "prepare/key_scale.h"

namespace kvsieve::cpu {
namespace {

constexpr std::int64_t kKeysPerTask = 256;
constexpr std::uint8_t kE4M3Nan = 0x7F;  // the one that a GPU writes, whatever the sign

float load_value(const StoreParams& params, std::int64_t index) {
  if (params.keys_dtype == DType::kFloat32) return static_cast<const float*>(params.keys)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(params.keys)[index];
  return params.keys_dtype == DType::kFloat16 ? half_to_float(bits) : bfloat16_to_float(bits);
}

void store_key(const StoreParams& params, std::int64_t key) {
  const int slot = params.slot(key);
  if (slot < 0) return;

  std::array<float, kHeadDim> values{};
  std::uint32_t amax_bits = 0;
  for (int i = 0; i < kHeadDim; ++i) {
    values[i] = load_value(params, key * params.key_stride + i * params.value_stride);
    amax_bits = std::max(amax_bits, magnitude_bits(values[i]));
  }

  const float scale = key_scale(amax_bits, params.rounding);
  std::ranges::transform(values, params.cache.values(slot), [scale](float value) {
    const float scaled = value / scale;
    return std::isnan(scaled) ? kE4M3Nan : float_to_e4m3(scaled);
  });
  std::memcpy(params.cache.scale(slot), &scale, sizeof scale);
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  parallel_for(ceil_div<std::int64_t>(params.num_keys, kKeysPerTask), context.num_threads, [&](std::int64_t task) {
    const std::int64_t end = std::min<std::int64_t>((task + 1) * kKeysPerTask, params.num_keys);
    for (std::int64_t key = task * kKeysPerTask; key < end; ++key) store_key(params, key);
  });
}

}  // namespace kvsieve::cpu

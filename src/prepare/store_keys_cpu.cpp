// store_keys on the CPU.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <span>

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

std::uint32_t amax_bits(std::span<const float> values) {
  std::uint32_t bits = 0;
  for (const float value : values) bits = std::max(bits, magnitude_bits(value));
  return bits;
}

void store_fp8(const StoreParams& params, int slot, std::span<const float> values) {
  const float scale = key_scale(amax_bits(values), params.rounding);
  std::uint8_t* chunk = params.cache.values(slot);
  for (int first = 0; first < kHeadDim; first += kChunkBytes, chunk += params.cache.chunk_stride()) {
    std::ranges::transform(values.subspan(first, kChunkBytes), chunk, [scale](float value) {
      const float scaled = value / scale;
      return std::isnan(scaled) ? kE4M3Nan : float_to_e4m3(scaled);
    });
  }
  std::memcpy(params.cache.scale(slot), &scale, sizeof scale);
}

void store_fp4(const PagedCache& cache, int slot, std::span<const float> values) {
  std::uint8_t* bytes = cache.values(slot);
  auto* scales = reinterpret_cast<std::uint8_t*>(cache.scale(slot));
  for (int first = 0; first < kHeadDim; first += kFp4GroupValues) {
    const GroupScale scale(amax_bits(values.subspan(first, kFp4GroupValues)));
    for (int i = first; i < first + kFp4GroupValues; i += 2) bytes[i / 2] = scale.encode(values[i], values[i + 1]);
    scales[first / kFp4GroupValues] = scale.byte();
  }
}

void store_key(const StoreParams& params, std::int64_t key) {
  const int slot = params.slot(key);
  if (slot < 0) return;

  std::array<float, kHeadDim> values{};
  for (int i = 0; i < kHeadDim; ++i) values[i] = load_value(params, key * params.key_stride + i * params.value_stride);
  if (params.cache.format == KeyFormat::kFp4) return store_fp4(params.cache, slot, values);
  store_fp8(params, slot, values);
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  parallel_for(ceil_div<std::int64_t>(params.num_keys, kKeysPerTask), context.num_threads, [&](std::int64_t task) {
    const std::int64_t end = std::min<std::int64_t>((task + 1) * kKeysPerTask, params.num_keys);
    for (std::int64_t key = task * kKeysPerTask; key < end; ++key) store_key(params, key);
  });
}

}  // namespace kvsieve::cpu

// store_keys on the CPU.
#include <array>
#include <cstring>
#include <span>

#include "cache/backends.h"
#include "formats/key_scale.h"
#include "formats/quantise_cpu.h"

namespace kvsieve::cpu {
namespace {

void store_fp8(const StoreParams& params, int slot, std::span<const float> values) {
  const float scale = key_scale(amax_bits(values), params.rounding);
  std::uint8_t* chunk = params.cache.values(slot);
  for (int first = 0; first < kHeadDim; first += kChunkBytes, chunk += params.cache.chunk_stride()) {
    encode_e4m3(values.subspan(first, kChunkBytes), scale, chunk);
  }
  std::memcpy(params.cache.scale(slot), &scale, sizeof scale);
}

void store_fp4(const PagedCache& cache, int slot, std::span<const float> values) {
  std::uint8_t* bytes = cache.values(slot);
  auto* scales = reinterpret_cast<std::uint8_t*>(cache.scale(slot));
  for (int first = 0; first < kHeadDim; first += kFp4ValuesPerScale) {
    const GroupScale scale(amax_bits(values.subspan(first, kFp4ValuesPerScale)));
    for (int i = first; i < first + kFp4ValuesPerScale; i += 2) bytes[i / 2] = scale.encode(values[i], values[i + 1]);
    scales[first / kFp4ValuesPerScale] = scale.byte();
  }
}

void store_key(const StoreParams& params, std::int64_t key) {
  const int slot = params.slot(key);
  if (slot < 0) return;

  std::array<float, kHeadDim> values{};
  for (int i = 0; i < kHeadDim; ++i) {
    values[i] = load_value(params.keys, params.keys_dtype, key * params.key_stride + i * params.value_stride);
  }
  if (params.cache.format == KeyFormat::kFp4) return store_fp4(params.cache, slot, values);
  store_fp8(params, slot, values);
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  store_in_parallel(params.num_keys, context, [&](std::int64_t key) { store_key(params, key); });
}

}  // namespace kvsieve::cpu

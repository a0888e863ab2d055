// store_mla_tokens on the CPU.
#include <array>
#include <cstring>
#include <span>

#include "cache/backends.h"
#include "formats/key_scale.h"
#include "formats/quantise_cpu.h"

namespace kvsieve::cpu {
namespace {

template <int kCount>
std::array<float, kCount> load(const TokenValues& source, DType dtype, std::int64_t token) {
  std::array<float, kCount> values{};
  for (int i = 0; i < kCount; ++i) values[i] = load_value(source.data, dtype, source.index(token, i));
  return values;
}

// Writes a group's codes, and returns its scale.
float store_group(std::span<const float> values, ScaleRounding rounding, std::uint8_t* codes) {
  const float scale = key_scale(amax_bits(values), rounding);
  encode_e4m3(values, scale, codes);
  return scale;
}

void store_bfloat16(std::span<const float> values, std::uint8_t* bytes) {
  std::ranges::transform(values, reinterpret_cast<std::uint16_t*>(bytes), float_to_bfloat16);
}

void store_v32(std::span<const float> latent, std::span<const float> rope, ScaleRounding rounding,
               std::uint8_t* token) {
  std::array<float, kLatentDim / V32Token::kValuesPerScale> scales{};
  for (int first = 0; first < kLatentDim; first += V32Token::kValuesPerScale) {
    scales[first / V32Token::kValuesPerScale] =
        store_group(latent.subspan(first, V32Token::kValuesPerScale), rounding, token + first);
  }
  std::memcpy(token + V32Token::kScalesOffset, scales.data(), sizeof scales);
  store_bfloat16(rope, token + V32Token::kRopeOffset);
}

void store_v4(std::span<const float> latent, std::uint8_t* values, std::uint8_t* scales) {
  for (int first = 0; first < V4Token::kFp8Values; first += V4Token::kValuesPerScale) {
    const auto group = latent.subspan(first, V4Token::kValuesPerScale);
    scales[first / V4Token::kValuesPerScale] =
        scale_byte(store_group(group, ScaleRounding::kUpToPowerOfTwo, values + first));
  }
  scales[V4Token::kScaleBytes - 1] = 0;
  store_bfloat16(latent.subspan(V4Token::kFp8Values), values + V4Token::kFp8Values);
}

void store_token(const StoreTokensParams& params, std::int64_t token) {
  const PackedCache& cache = params.cache;
  const RawIndex slot = params.slots.raw(static_cast<int>(token));
  if (!slot.below(cache.num_slots)) return;

  const auto latent = load<kLatentDim>(params.latent, params.dtype, token);
  if (cache.format == TokenFormat::kV4) return store_v4(latent, cache.values_of(slot.low), cache.rest_of(slot.low));
  store_v32(latent, load<kRopeDim>(params.rope, params.dtype, token), params.rounding, cache.values_of(slot.low));
}

}  // namespace

void store_mla_tokens(const StoreTokensParams& params, const Context& context) {
  store_in_parallel(params.num_tokens, context, [&](std::int64_t token) { store_token(params, token); });
}

}  // namespace kvsieve::cpu

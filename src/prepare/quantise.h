// Quantises factor * vector with the scales of store_keys, and writes the codes. Values are multiplied by
// factor / scale, where store_keys divides each one.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include <cstdint>

#include "formats/fp4.h"
#include "formats/key_scale.h"
#include "formats/unscaled_keys.h"
#include "prepare/lane_vector.h"

namespace kvsieve {

// max(|a|, |b|), or a NaN if either is one.
KVSIEVE_HOST_DEVICE float larger_magnitude(float a, float b) {
#ifdef __CUDA_ARCH__
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(fabsf(a)), "f"(fabsf(b)));
  return result;
#else
  return float_from_bits(greater(magnitude_bits(a), magnitude_bits(b)));
#endif
}

// The magnitude_bits of factor * amax, over kCount scale blocks from `first`. All the lanes call it.
template <int kCount, class Lanes>
KVSIEVE_HOST_DEVICE std::uint32_t amax_of(const Lanes& lanes, const LaneVector<Lanes>& vector, int first,
                                          float factor) {
  constexpr int kRun = kRunOf<Lanes>;
  float amax = vector.at[first][0];
  KVSIEVE_UNROLL
  for (int i = 1; i < kCount * kRun; ++i) amax = larger_magnitude(amax, vector.at[first + i / kRun][i % kRun]);
  return lanes.largest(magnitude_bits(product(amax, factor)));
}

KVSIEVE_HOST_DEVICE std::uint16_t e4m3_pair(float low, float high) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
  return __nv_cvt_float2_to_fp8x2({low, high}, __NV_SATFINITE, __NV_E4M3);
#else
  return e4m3_code(low) | e4m3_code(high) << 8;
#endif
}

// Stores kCount scale blocks from kFirst on, times `multiplier`. `chunk_stride` is that of PagedCache.
template <int kFirst = 0, int kCount = kScaleBlocks, class Lanes>
KVSIEVE_HOST_DEVICE void store_e4m3(const Lanes& lanes, const LaneVector<Lanes>& vector, float multiplier,
                                    std::uint8_t* bytes, int chunk_stride = kChunkBytes) {
  constexpr int kRun = kRunOf<Lanes>;
  constexpr int kPiece = lesser(kRun, 8);
  const auto offset_of = [&](unsigned value) { return value / kChunkBytes * chunk_stride + value % kChunkBytes; };
  std::uint8_t* const first = bytes + offset_of(kRun * lanes.index);
  LaneVector<Lanes>::for_each([&](int b, int i) {
    if (b < kFirst || b >= kFirst + kCount || i % kPiece != 0) return;
    const float* const values = &vector.at[b][i];
    std::uint8_t* const piece = first + offset_of(b * kFp4ValuesPerScale + i);
    if constexpr (kPiece == 1) {
      *piece = static_cast<std::uint8_t>(e4m3_pair(product(values[0], multiplier), 0));
    } else {
      Words<std::uint16_t, kPiece / 2> codes;
      KVSIEVE_UNROLL
      for (int j = 0; j < kPiece; j += 2) {
        codes.at[j / 2] = e4m3_pair(product(values[j], multiplier), product(values[j + 1], multiplier));
      }
      store_as(piece, codes);
    }
  });
}

// The same with one scale, which it returns.
template <int kFirst = 0, int kCount = kScaleBlocks, class Lanes>
KVSIEVE_HOST_DEVICE float store_fp8(const Lanes& lanes, const LaneVector<Lanes>& vector, float factor,
                                    ScaleRounding rounding, std::uint8_t* bytes, int chunk_stride = kChunkBytes) {
  const float scale = key_scale(amax_of<kCount>(lanes, vector, kFirst, factor), rounding);
  store_e4m3<kFirst, kCount>(lanes, vector, factor / scale, bytes, chunk_stride);
  return scale;
}

// Stores 128 values without a scale. In a wide vector they are the second half if `half` is 1.
template <class Lanes>
KVSIEVE_HOST_DEVICE void store_unscaled(const Lanes& lanes, LaneVector<Lanes> vector, float factor, UnscaledKeys format,
                                        std::uint8_t* bytes, std::ptrdiff_t half = 0) {
  if (!format.is_bfloat16) return store_e4m3(lanes, vector, factor, bytes + half * kVectorDim);
  LaneVector<Lanes>::for_each([&](int b, int i) { vector.at[b][i] = product(vector.at[b][i], factor); });
  store_runs<DType::kBFloat16>(lanes, vector.at, bytes + half * 2 * kVectorDim);
}

// Writes codes[b][p], the nibbles of piece p of this lane's run in scale block b.
template <class Lanes, int kPieces>
KVSIEVE_HOST_DEVICE void write_nibbles(const Lanes& lanes, const std::uint32_t (&codes)[kScaleBlocks][kPieces],
                                       std::uint8_t* bytes) {
  constexpr int kRun = kRunOf<Lanes>;
  constexpr std::ptrdiff_t kScaleBlockBytes = kFp4ValuesPerScale / 2;
  const bool is_odd = lanes.index % 2 != 0;
  KVSIEVE_UNROLL
  for (int b = 0; b < kScaleBlocks; ++b) {
    std::uint8_t* const codes_at = bytes + b * kScaleBlockBytes;
    if constexpr (kRun == 1) {
      const std::uint32_t next = lanes.exchange(codes[b][0], 1);
      if (!is_odd) codes_at[lanes.index / 2] = static_cast<std::uint8_t>(codes[b][0] | next << 4);
    } else if constexpr (kRun == 2) {
      codes_at[lanes.index] = static_cast<std::uint8_t>(codes[b][0]);
    } else if constexpr (kRun == 8) {
      // Neighbouring lanes trade a word and take a scale block each, so that one store fills a sector of 32 bytes.
      if (b % 2 != 0) continue;
      const std::uint32_t traded = lanes.exchange(is_odd ? codes[b][0] : codes[b + 1][0], 1);
      const Words<std::uint32_t, 2> pair{{is_odd ? traded : codes[b][0], is_odd ? codes[b + 1][0] : traded}};
      store_as(codes_at + (is_odd ? kScaleBlockBytes : 0) + lanes.index / 2 * sizeof pair, pair);
    } else {
      static_assert(Lanes::kCount == 1);
      std::memcpy(codes_at, codes[b], kScaleBlockBytes);
    }
  }
}

// DeepSeek-V4.1's FP4 scales go down to the smallest normal float.
KVSIEVE_HOST_DEVICE float smallest_fp4_amax(bool v41_rounding) {
  return v41_rounding ? kE2m1Max * 0x1p-126F : kSmallestAmax;
}

// Returns the four scale bytes.
template <class Lanes>
KVSIEVE_HOST_DEVICE std::uint32_t store_fp4(const Lanes& lanes, const LaneVector<Lanes>& vector, float factor,
                                            float smallest_amax, std::uint8_t* bytes) {
  constexpr int kPiece = lesser(kRunOf<Lanes>, 8);
  constexpr int kPieces = kRunOf<Lanes> / kPiece;
  std::uint32_t scales = 0;
  std::uint32_t codes[kScaleBlocks][kPieces];
  KVSIEVE_UNROLL
  for (int b = 0; b < kScaleBlocks; ++b) {
    const Fp4Scale scale(amax_of<1>(lanes, vector, b, factor), smallest_amax);
    const float multiplier = product(factor, scale.reciprocal());
    scales |= std::uint32_t{scale.byte()} << (8 * b);
    KVSIEVE_UNROLL
    for (int p = 0; p < kPieces; ++p) {
      float scaled[kPiece];
      KVSIEVE_UNROLL
      for (int j = 0; j < kPiece; ++j) scaled[j] = product(vector.at[b][p * kPiece + j], multiplier);
      codes[b][p] = pack_e2m1<kPiece>(scaled) & (scale.is_finite() ? ~0U : 0U);
    }
  }
  write_nibbles(lanes, codes, bytes);
  return scales;
}

}  // namespace kvsieve

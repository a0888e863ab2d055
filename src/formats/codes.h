// What formats are made of: codes, the scales that they share, and the quantiser of each pair.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp8.h>
#endif

#include <bit>
#include <cstdint>

#include "base/portability.h"
#include "formats/elements.h"
#include "formats/key_scale.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// A vector's codes are contiguous in chunks of this many bytes, in every layout.
inline constexpr int kChunkBytes = 16;

// Codes. to_float() reads the lowest kBits of its word. NVIDIA's tensor cores know only the OCP's formats.
struct E4m3 {
  static constexpr int kBits = 8;
  static constexpr bool kIsOcp = true;
  static constexpr DType kDType = DType::kFloat8E4M3;
  KVSIEVE_HOST_DEVICE static constexpr float to_float(std::uint32_t word) { return e4m3_to_float(word & 0xFFU); }
};

struct E4m3Fnuz {
  static constexpr int kBits = 8;
  static constexpr bool kIsOcp = false;
  static constexpr DType kDType = DType::kFloat8E4M3Fnuz;
  KVSIEVE_HOST_DEVICE static constexpr float to_float(std::uint32_t word) { return e4m3fnuz_to_float(word & 0xFFU); }
};

// Two to a byte, the even one in the low nibble.
struct E2m1 {
  static constexpr int kBits = 4;
  static constexpr bool kIsOcp = true;
  static constexpr DType kDType = DType::kUInt8;
  KVSIEVE_HOST_DEVICE static constexpr float to_float(std::uint32_t word) { return e2m1_to_float(word); }
};

// Scales. from_float() takes one that has been rounded as rounding() says, and raised to kLeast.
struct Float32Scale {
  static constexpr int kBits = 32;
  static constexpr float kLeast = 0;
  using Bits = std::uint32_t;
  KVSIEVE_HOST_DEVICE static ScaleRounding rounding(ScaleRounding asked) { return asked; }
  KVSIEVE_HOST_DEVICE static Bits from_float(float scale) { return std::bit_cast<Bits>(scale); }
  KVSIEVE_HOST_DEVICE static float to_float(Bits bits) { return std::bit_cast<float>(bits); }
};

// An infinity and a NaN both give the NaN byte.
struct Ue8m0Scale {
  static constexpr int kBits = 8;
  static constexpr float kLeast = 0;
  using Bits = std::uint8_t;
  KVSIEVE_HOST_DEVICE static ScaleRounding rounding(ScaleRounding /*asked*/) { return ScaleRounding::kUpToPowerOfTwo; }
  KVSIEVE_HOST_DEVICE static Bits from_float(float scale) { return magnitude_bits(scale) >> 23; }
  KVSIEVE_HOST_DEVICE static float to_float(Bits bits) { return ue8m0_to_float(bits); }
};

struct E4m3Scale {
  static constexpr int kBits = 8;
  static constexpr float kLeast = 0x1p-9F;
  using Bits = std::uint8_t;
  KVSIEVE_HOST_DEVICE static float to_float(Bits bits) { return e4m3_to_float(bits); }
};

// In the place of the codes or the scales of a format that has none.
struct Absent {
  static constexpr int kBits = 0;
};

// Made from the largest magnitude_bits of a scale block. It gives the scale, and the codes of one value or of four.
template <class Code, class Scale>
class Quantiser;

template <class Scale>
class Quantiser<E4m3, Scale> {
 public:
  KVSIEVE_HOST_DEVICE Quantiser(std::uint32_t amax_bits, ScaleRounding rounding)
      : scale_(key_scale(amax_bits, Scale::rounding(rounding))) {
    if (Scale::kLeast > 0 && scale_ < Scale::kLeast) scale_ = Scale::kLeast;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE typename Scale::Bits scale() const { return Scale::from_float(scale_); }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint32_t code(float value) const {
#ifdef __CUDA_ARCH__
    return __nv_cvt_float_to_fp8(value / scale_, __NV_SATFINITE, __NV_E4M3);
#else
    return e4m3_code(value / scale_);
#endif
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint32_t codes(const float* four) const {
    std::uint32_t word = 0;
    KVSIEVE_UNROLL
    for (int i = 0; i < 4; ++i) word |= code(four[i]) << (8 * i);
    return word;
  }

 private:
  float scale_;
};

template <>
class Quantiser<E2m1, Ue8m0Scale> {
 public:
  KVSIEVE_HOST_DEVICE Quantiser(std::uint32_t amax_bits, ScaleRounding /*rounding*/) : scale_(amax_bits) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t scale() const { return scale_.byte(); }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint16_t codes(const float* four) const {
    return scale_.encode(four[0], four[1]) | scale_.encode(four[2], four[3]) << 8;
  }

 private:
  Fp4Scale scale_;
};

// The scale is amax / 6 to the nearest E4M3, so a value may saturate. A block that holds a NaN or an infinity gets the
// NaN scale and codes of zero.
template <>
class Quantiser<E2m1, E4m3Scale> {
 public:
  KVSIEVE_HOST_DEVICE Quantiser(std::uint32_t amax_bits, ScaleRounding /*rounding*/)
      : bits_(amax_bits < kExponentMask
                  ? float_to_e4m3(greater(float_from_bits(amax_bits) / kE2m1Max, float{E4m3Scale::kLeast}))
                  : kNan),
        scale_(e4m3_to_float(bits_)) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t scale() const { return bits_; }

  // A product with the reciprocal could cross a tie.
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint32_t code(float value) const {
    return bits_ == kNan ? 0 : float_to_e2m1(value / scale_);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint16_t codes(const float* four) const {
    return code(four[0]) | code(four[1]) << 4 | code(four[2]) << 8 | code(four[3]) << 12;
  }

 private:
  static constexpr std::uint8_t kNan = 0x7F;

  std::uint8_t bits_;
  float scale_;
};

// Where the codes and the scales of a vector go.
struct CodePlace {
  std::uint8_t* codes = nullptr;
  std::uint8_t* scales = nullptr;
  int chunk_stride = kChunkBytes;
};

// kCount codes, of which each kScaleBlock share a scale. Keys and tokens both start with these.
template <class CodeType, class ScaleType, int kCount, int kScaleBlock>
struct ScaledCodes {
  using Code = CodeType;
  using Scale = ScaleType;
  using BlockQuantiser = Quantiser<Code, Scale>;
  static constexpr int kCodes = kCount;
  static constexpr int kCodeBytes = kCodes * Code::kBits / 8;
  static constexpr int kValuesPerScale = kScaleBlock;
  static constexpr int kScales = kCodes / kValuesPerScale;
  static constexpr int kUsedScaleBytes = kScales * Scale::kBits / 8;
  static_assert(kCodes % kValuesPerScale == 0 && kCodeBytes % kChunkBytes == 0);

  // The scale of a value.
  KVSIEVE_HOST_DEVICE static float scale_of(const std::uint8_t* scales, unsigned value) {
    return Scale::to_float(load_as<typename Scale::Bits>(scales + scale_offset(value)));
  }

  // Where the code of a value goes, which must start a byte.
  KVSIEVE_HOST_DEVICE static std::uint8_t* code_address(unsigned value, const CodePlace& place) {
    const unsigned byte = value / (8 / Code::kBits);
    return place.codes + (byte / kChunkBytes * place.chunk_stride + byte % kChunkBytes);
  }

  // Of the scale block that starts at `first`.
  KVSIEVE_HOST_DEVICE static void store_scale(const BlockQuantiser& quantiser, unsigned first, const CodePlace& place) {
    store_as(place.scales + scale_offset(first), quantiser.scale());
  }

 private:
  KVSIEVE_HOST_DEVICE static unsigned scale_offset(unsigned value) {
    return value / kValuesPerScale * (Scale::kBits / 8);
  }
};

}  // namespace kvsieve

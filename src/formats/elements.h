// Loads and stores of float32, float16 and bfloat16 values, on any device. Loading and widening are separate steps, so
// that a GPU can issue more loads before it waits for the first.
#pragma once

#ifdef __CUDACC__
#include <cuda_fp16.h>
#endif

#include <bit>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/portability.h"
#include "formats/fp8.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// An element's bits.
template <DType kType>
using Element = std::conditional_t<kType == DType::kFloat32, std::uint32_t, std::uint16_t>;

// Calls function.operator()<kType>() for a dtype that has passed Argument::floats().
template <class Function>
void with_float_type(DType dtype, const Function& function) {
  if (dtype == DType::kFloat32) return function.template operator()<DType::kFloat32>();
  if (dtype == DType::kFloat16) return function.template operator()<DType::kFloat16>();
  function.template operator()<DType::kBFloat16>();
}

// Of a 16-bit type, the low half of `bits`.
template <DType kType>
KVSIEVE_HOST_DEVICE float widen(std::uint32_t bits) {
  if constexpr (kType == DType::kFloat16) {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(static_cast<std::uint16_t>(bits)));
#else
    return half_to_float(static_cast<std::uint16_t>(bits));
#endif
  } else {
    return std::bit_cast<float>(kType == DType::kFloat32 ? bits : bits << 16);
  }
}

// To the nearest even.
template <DType kType>
KVSIEVE_HOST_DEVICE Element<kType> round_to(float value) {
  if constexpr (kType == DType::kFloat32) {
    return std::bit_cast<std::uint32_t>(value);
  } else {
    return kType == DType::kFloat16 ? float_to_half(value) : float_to_bfloat16(value);
  }
}

// On a GPU the address must be aligned for T.
template <class T>
KVSIEVE_HOST_DEVICE T load_as(const void* address) {
#ifdef __CUDA_ARCH__
  return *static_cast<const T*>(address);
#else
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
#endif
}

template <class T>
KVSIEVE_HOST_DEVICE void store_as(void* address, const T& value) {
#ifdef __CUDA_ARCH__
  *static_cast<T*>(address) = value;
#else
  std::memcpy(address, &value, sizeof value);
#endif
}

// Words that a GPU moves 16 bytes at a time.
template <class Word, int kCount>
struct alignas(lesser<std::size_t>(sizeof(Word) * kCount, 16)) Words {
  Word at[kCount];
};

// Adjacent elements, as they were loaded.
template <DType kType, int kCount>
struct RawRun {
  static constexpr bool kIsPaired = kType != DType::kFloat32 && kCount > 1;
  std::conditional_t<kIsPaired, Words<std::uint32_t, (kCount + 1) / 2>, Words<Element<kType>, kCount>> words;

  KVSIEVE_HOST_DEVICE float operator[](int i) const {
    if constexpr (kIsPaired) {
      const std::uint32_t pair = words.at[i / 2];
      if (i % 2 == 0) return widen<kType>(pair);
      return kType == DType::kBFloat16 ? std::bit_cast<float>(pair & 0xFFFF0000U) : widen<kType>(pair >> 16);
    } else {
      return widen<kType>(words.at[i]);
    }
  }
};

// An element whose dtype is known only at run time, as it was loaded.
class RawFloat {
 public:
  KVSIEVE_HOST_DEVICE RawFloat(const void* values, DType dtype, std::int64_t index) : dtype_(dtype) {
    if (dtype == DType::kFloat32) bits_ = load_as<std::uint32_t>(static_cast<const std::uint32_t*>(values) + index);
    if (dtype != DType::kFloat32) bits_ = load_as<std::uint16_t>(static_cast<const std::uint16_t*>(values) + index);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE float value() const {
    const float wide = std::bit_cast<float>(bits_ << (dtype_ == DType::kBFloat16 ? 16 : 0));
    return dtype_ == DType::kFloat16 ? widen<DType::kFloat16>(bits_) : wide;
  }

 private:
  DType dtype_;
  std::uint32_t bits_ = 0;
};

}  // namespace kvsieve

// Loads tokens whose values are exact in bfloat16 into a tile of 16-bit keys, so that the portable kernel serves them.
//
// A lane copies its codes and scales to where its own values will be, and then widens them in place. No lane touches
// another's bytes, so none waits for another.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "attention/gpu/halves.cuh"
#include "attention/route.h"
#include "attention/sparse_params.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {

// The two encodings that the kernels are written for.
template <class Format>
concept Fp4Token = std::is_same_v<typename Format::Code, E2m1> && std::is_same_v<typename Format::Scale, E4m3Scale> &&
                   Format::kValuesPerScale == 16 && Format::kValueBytes == 256;
template <class Format>
concept Fp8Token =
    std::is_same_v<typename Format::Code, E4m3> && std::is_base_of_v<Ue8m0Scale, typename Format::Scale> &&
    Format::kValuesPerScale == 32 && Format::kValueBytes == 512;

__device__ __forceinline__ bool holds_fp4(const SparseParams& params, bool is_extra) {
  const auto holds = [](const SlotList& list) {
    return TokenFormats::is(list.cache.format, []<class Format>(Format) { return Fp4Token<Format>; });
  };
  return is_extra ? holds(params.lists[1]) : holds(params.lists[0]);
}

// A UE8M0 scale in bfloat16. The top bit of the mantissa makes 2^-127 of the smallest byte, and NaN of the largest.
__device__ __forceinline__ std::uint32_t bfloat_of_ue8m0(std::uint32_t byte) {
  return byte << 7 | ((byte + 1 & 0xfeU) == 0 ? 0x40U : 0U);
}

// A warp takes four tokens, and a lane four pieces of 16 values, 64 values apart. Eight neighbouring lanes have two
// tokens, which keeps them in different banks.
class TokenPart {
 public:
  static constexpr int kWarpTokens = 4;

  __device__ static int token() { return Warp::lane() / 4 % kWarpTokens; }
  __device__ static int first_value() { return 256 * half() + 16 * quarter(); }

  // The places of the first piece's first and last eight values, and the bytes from piece to piece.
  __device__ TokenPart(std::uint8_t* first, std::uint8_t* second, int stride, bool is_fp4)
      : first_(first), second_(second), stride_(stride), is_fp4_(is_fp4) {}

  // A null token is all zeros.
  __device__ void start_loading(const std::uint16_t* codes, const std::uint16_t* scales) const {
    const bool copies = codes != nullptr;
    if (is_fp4_) {
      ptx::copy_async_or_zero<16>(second_, scales + 8 * half(), copies);
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        ptx::copy_async_or_zero<8>(first_ + i * stride_, codes + first_value() / 4 + 16 * i, copies);
    } else {
      ptx::copy_async_or_zero<8>(second_, scales + 4 * half(), copies);
#pragma unroll
      for (int i = 0; i < kPieces; ++i)
        ptx::copy_async_or_zero<16>(first_ + i * stride_, codes + first_value() / 2 + 32 * i, copies);
    }
  }

  // Once this lane's copies have landed.
  __device__ void widen() const {
    if (is_fp4_) {
      const auto all = load_as<uint4>(second_);
      const std::uint32_t selector = 0x40 + 0x11 * quarter();
      const std::uint32_t scales =
          ptx::permute(ptx::permute(all.x, all.y, selector), ptx::permute(all.z, all.w, selector), 0x5410);
      for_pieces<uint2>([&](int i, uint2 codes) {
        const std::uint32_t scale = to_bfloat(widen_e4m3(ptx::permute(scales, 0, 0x1111 * i)).x);
        store_as(first_ + i * stride_, times(from_e2m1(codes.x), scale));
        store_as(second_ + i * stride_, times(from_e2m1(codes.y), scale));
      });
    } else {
      const auto all = load_as<uint2>(second_);
      const std::uint32_t scales = ptx::permute(all.x, all.y, 0x6420 + 0x1111 * (quarter() / 2));
      for_pieces<uint4>([&](int i, uint4 codes) {
        const std::uint32_t scale = bfloat_of_ue8m0(scales >> 8 * i & 0xffU) * 0x10001U;
        store_as(first_ + i * stride_, times(from_e4m3(codes.x, codes.y), scale));
        store_as(second_ + i * stride_, times(from_e4m3(codes.z, codes.w), scale));
      });
    }
  }

 private:
  static constexpr int kPieces = 4;

  __device__ static int half() { return Warp::lane() / 16; }
  __device__ static int quarter() { return Warp::lane() % 4; }

  // Each piece's codes are read before the one before it is written, since the compiler cannot tell them apart.
  template <class Codes, class Visit>
  __device__ void for_pieces(Visit visit) const {
    auto next = load_as<Codes>(first_);
#pragma unroll
    for (int i = 0; i < kPieces; ++i) {
      const Codes codes = next;
      if (i + 1 < kPieces) next = load_as<Codes>(first_ + (i + 1) * stride_);
      visit(i, codes);
    }
  }

  __device__ static std::uint32_t to_bfloat(std::uint32_t halves) {
    const float2 pair = __half22float2(reinterpret_cast<const __half2&>(halves));
    return pack_pair<__nv_bfloat16>(pair.x, pair.y);
  }

  __device__ static uint4 from_e4m3(std::uint32_t first, std::uint32_t second) {
    const uint2 low = widen_e4m3(first);
    const uint2 high = widen_e4m3(second);
    return {to_bfloat(low.x), to_bfloat(low.y), to_bfloat(high.x), to_bfloat(high.y)};
  }

  // Looks up the low and the high byte of each size in bfloat16, four codes at a time.
  __device__ static uint4 from_e2m1(std::uint32_t codes) {
    const auto four = [&](std::uint32_t sizes, std::uint32_t sign_selector) {
      const std::uint32_t signs = ptx::permute(codes << 4, codes, sign_selector) & 0x80808080U;
      const std::uint32_t low = ptx::permute(0xc0800000U, 0xc0804000U, sizes);
      const std::uint32_t high = ptx::permute(0x3f3f3f00U, 0x40404040U, sizes) | signs;
      return uint2{ptx::permute(low, high, 0x5140), ptx::permute(low, high, 0x7362)};
    };
    const std::uint32_t sizes = codes & 0x77777777U;
    const uint2 first = four(sizes, 0x5140);
    const uint2 second = four(sizes >> 16, 0x7362);
    return {first.x, first.y, second.x, second.y};
  }

  __device__ static uint4 times(uint4 values, std::uint32_t scale) {
    const auto scaled = [&](std::uint32_t pair) {
      const __nv_bfloat162 product =
          __hmul2(reinterpret_cast<const __nv_bfloat162&>(pair), reinterpret_cast<const __nv_bfloat162&>(scale));
      return reinterpret_cast<const std::uint32_t&>(product);
    };
    return {scaled(values.x), scaled(values.y), scaled(values.z), scaled(values.w)};
  }

  std::uint8_t* first_;
  std::uint8_t* second_;
  int stride_;
  bool is_fp4_;
};

}  // namespace kvsieve::gpu

// FP8 warpgroup matrix products on operands in shared memory.
#pragma once

#include <cstdint>

#include "common/ptx.cuh"

namespace kvsieve::hopper {

// Operands are rows of 128 bytes, aligned to 1024, whose 16-byte chunks are swizzled as the tensor copy does it.
inline constexpr int kOperandAlignment = 1024;

__device__ __forceinline__ int swizzled_offset(int row, int byte) { return row * 128 + (byte ^ ((row & 7) << 4)); }

__device__ __forceinline__ std::uint64_t operand_descriptor(const void* operand) {
  constexpr std::uint64_t kSwizzle128 = std::uint64_t{1} << 62;
  constexpr std::uint64_t kEightRowStride = std::uint64_t{1024 >> 4} << 32;
  return kSwizzle128 | kEightRowStride | (ptx::shared_address(operand) & 0x3ffff) >> 4;
}

#define KVSIEVE_EIGHT(d, i)                                                                                   \
  "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), \
      "+f"(d[i + 7])

template <bool kAccumulate>
__device__ __forceinline__ void wgmma_k32(float (&d)[16], std::uint64_t a, std::uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15}, %16, %17, %18, 1, 1;"
      : KVSIEVE_EIGHT(d, 0), KVSIEVE_EIGHT(d, 8)
      : "l"(a), "l"(b), "n"(kAccumulate ? 1 : 0));
}

template <bool kAccumulate>
__device__ __forceinline__ void wgmma_k32(float (&d)[32], std::uint64_t a, std::uint64_t b) {
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 "
      "{%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31}, %32, %33, %34, 1, 1;"
      : KVSIEVE_EIGHT(d, 0), KVSIEVE_EIGHT(d, 8), KVSIEVE_EIGHT(d, 16), KVSIEVE_EIGHT(d, 24)
      : "l"(a), "l"(b), "n"(kAccumulate ? 1 : 0));
}

#undef KVSIEVE_EIGHT

// Starts d = a [64 x 128] * b [2 * kValues x 128]^T. In warp w, lane l gets rows 16 w + l / 4 and 8 further on, and
// columns 8 j + 2 (l % 4) and the next: d[4 j] and d[4 j + 1] for the first row, d[4 j + 2] and d[4 j + 3] for the
// second.
template <int kValues>
__device__ __forceinline__ void start_product(float (&d)[kValues], const void* a, const void* b) {
  constexpr int kStep = 32 >> 4;
  const std::uint64_t a_descriptor = operand_descriptor(a);
  const std::uint64_t b_descriptor = operand_descriptor(b);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  wgmma_k32<false>(d, a_descriptor, b_descriptor);
#pragma unroll
  for (int i = 1; i < 4; ++i) wgmma_k32<true>(d, a_descriptor + i * kStep, b_descriptor + i * kStep);
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kValues>
__device__ __forceinline__ void finish_product(float (&d)[kValues]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // Keeps the compiler from reading the results before the wait.
#pragma unroll
  for (float& value : d) asm volatile("" : "+f"(value)::"memory");
}

}  // namespace kvsieve::hopper

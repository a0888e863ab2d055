// A warpgroup matrix product of 16-bit values with 128 columns, whose first operand is in registers.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/ptx/wgmma.cuh"

namespace kvsieve::hopper {

#define KVSIEVE_OUT_4(c, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define KVSIEVE_OUT_16(c, i) \
  KVSIEVE_OUT_4(c, i), KVSIEVE_OUT_4(c, i + 4), KVSIEVE_OUT_4(c, i + 8), KVSIEVE_OUT_4(c, i + 12)
#define KVSIEVE_STEP(types, c)                                                                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." types                                                \
               " {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
               "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, %32, %33, %34, %35, %36, %37, %38, %39, "   \
               "%40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, "   \
               "%59, %60, %61, %62, %63}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;"                              \
               : KVSIEVE_OUT_16(c, 0), KVSIEVE_OUT_16(c, 16), KVSIEVE_OUT_16(c, 32), KVSIEVE_OUT_16(c, 48)         \
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b), "n"(kAccumulate ? 1 : 0), "n"(kTransposed ? 1 : 0))

// With kTransposed the second operand is stored transposed. Without kAccumulate `d` is only written, and so takes no
// registers before.
template <class Half, bool kAccumulate, bool kTransposed>
__device__ __forceinline__ void wgmma_step_128(float (&d)[64], uint4 a, std::uint64_t b) {
  if constexpr (std::is_same_v<Half, __half> && kAccumulate) {
    KVSIEVE_STEP("f16.f16", "+f");
  } else if constexpr (std::is_same_v<Half, __half>) {
    KVSIEVE_STEP("f16.f16", "=f");
  } else if constexpr (kAccumulate) {
    KVSIEVE_STEP("bf16.bf16", "+f");
  } else {
    KVSIEVE_STEP("bf16.bf16", "=f");
  }
}

#undef KVSIEVE_STEP
#undef KVSIEVE_OUT_16
#undef KVSIEVE_OUT_4

}  // namespace kvsieve::hopper

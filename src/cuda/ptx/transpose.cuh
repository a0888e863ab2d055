// Transposes a matrix in registers.
#pragma once

#include <cstdint>

namespace kvsieve::ptx {

// By a whole warp, on 8 x 8 values of 16 bits. Before and after, lane l has row l / 4 from column 2 (l % 4) on.
__device__ __forceinline__ std::uint32_t transposed_matrix(std::uint32_t pair) {
  std::uint32_t result;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(result) : "r"(pair));
  return result;
}

}  // namespace kvsieve::ptx

// Instructions that only selection needs.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm80.cuh"

namespace kvsieve::ptx {

// named_barrier_at() for a number of threads that is not a constant.
__device__ __forceinline__ void named_barrier_of(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
  if (kForSanitizer) asm volatile("bar.sync %0, %1;" ::"r"(id ^ kTwinBarrierBit), "r"(threads) : "memory");
}

// Of a word that is not zero. 31 - __clz would take two more instructions.
__device__ __forceinline__ int top_bit(std::uint32_t word) {
  int bit;
  asm("bfind.u32 %0, %1;" : "=r"(bit) : "r"(word));
  return bit;
}

}  // namespace kvsieve::ptx

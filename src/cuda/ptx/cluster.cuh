// The blocks of a cluster, which run at the same time and can write each other's shared memory (sm_90 and later).
#pragma once

#include <cstdint>

#include "cuda/ptx/memory_barrier.cuh"
#include "cuda/ptx/sm80.cuh"

namespace kvsieve::gpu {

struct Cluster {
  // A sync in two steps, which orders only what fence_barrier_init() has released.
  __device__ static void arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
  __device__ static void wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

  // Writes a value to another block's `target`, or this one's, and counts its bytes at that block's `landed`.
  __device__ static void send(int block, float2* target, float2 value, const ptx::MemoryBarrier& landed) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(
                     in_block(block, ptx::shared_address(target))),
                 "r"(__float_as_int(value.x)), "r"(__float_as_int(value.y)), "r"(in_block(block, landed.address()))
                 : "memory");
  }

  __device__ static void send(int block, float4* target, float4 value, const ptx::MemoryBarrier& landed) {
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(
                     in_block(block, ptx::shared_address(target))),
                 "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w), "r"(in_block(block, landed.address()))
                 : "memory");
  }

 private:
  __device__ static std::uint32_t in_block(int block, std::uint32_t own_address) {
    std::uint32_t address;
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(own_address), "r"(block));
    return address;
  }
};

}  // namespace kvsieve::gpu

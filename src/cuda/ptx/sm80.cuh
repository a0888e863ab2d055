// Named wrappers for the PTX that every supported card runs (sm_80 and later).
#pragma once

#include <cstdint>

namespace kvsieve::ptx {

// A build for compute-sanitizer spells out, at some cost in time, what its tools would otherwise report falsely.
#ifdef KVSIEVE_FOR_SANITIZER
inline constexpr bool kForSanitizer = true;
#else
inline constexpr bool kForSanitizer = false;
#endif

__device__ __forceinline__ std::uint32_t shared_address(const void* pointer) {
  return static_cast<std::uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lets the next kernel start its prologue. It publishes nothing: that kernel still waits for this one to finish. A
// kernel may do this before its own wait only if another kernel of the same call does it after.
__device__ __forceinline__ void let_next_kernel_launch() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Kernels wait through gpu::wait_for_earlier_kernels.
__device__ __forceinline__ void wait_for_prerequisite_grids() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once warps have passed different numbers of barriers, as the Hopper kernels' roles do, racecheck reports races
// between accesses that one barrier separates, but not two. So for it each named barrier has a twin, which orders the
// same threads in the same way.
inline constexpr int kTwinBarrierBit = 8;

template <int kThreads>
__device__ __forceinline__ void pass_twin_barrier(int id) {
  if (kForSanitizer) asm volatile("bar.sync %0, %1;" ::"r"(id ^ kTwinBarrierBit), "n"(kThreads) : "memory");
}

template <int kId, int kThreads>
__device__ __forceinline__ void named_barrier() {
  asm volatile("bar.sync %0, %1;" ::"n"(kId), "n"(kThreads) : "memory");
  pass_twin_barrier<kThreads>(kId);
}

template <int kThreads>
__device__ __forceinline__ void named_barrier_at(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
  pass_twin_barrier<kThreads>(id);
}

// Counts this thread at a named barrier, and goes on.
template <int kThreads>
__device__ __forceinline__ void named_arrive_at(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
  if (kForSanitizer) asm volatile("bar.arrive %0, %1;" ::"r"(id ^ kTwinBarrierBit), "n"(kThreads) : "memory");
}

// A named barrier that also tells whether any thread passed true.
template <int kThreads>
__device__ __forceinline__ bool named_barrier_or(int id, bool value) {
  int result;
  asm volatile("{ .reg .pred p, q; setp.ne.b32 p, %1, 0; bar.red.or.pred q, %2, %3, p; selp.b32 %0, 1, 0, q; }"
               : "=r"(result)
               : "r"(static_cast<int>(value)), "r"(id), "n"(kThreads)
               : "memory");
  pass_twin_barrier<kThreads>(id);
  return result != 0;
}

// A named barrier that also tells how many threads passed true.
template <int kId, int kThreads>
__device__ __forceinline__ int named_barrier_count(bool value) {
  int count;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; bar.red.popc.u32 %0, %2, %3, p; }"
               : "=r"(count)
               : "r"(static_cast<int>(value)), "n"(kId), "n"(kThreads)
               : "memory");
  pass_twin_barrier<kThreads>(kId);
  return count;
}

// Counts 0, 1, .. last, 0 and returns the value before, with release and acquire ordering across the device.
__device__ __forceinline__ std::uint32_t increment_wrapping(std::uint32_t* counter, std::uint32_t last) {
  std::uint32_t before;
  asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;" : "=r"(before) : "l"(counter), "r"(last) : "memory");
  return before;
}

// These read and write past L1, for blocks that wait for each other. Each pair of ints moves as one.
__device__ __forceinline__ std::uint32_t load_fresh(const std::uint32_t* global) {
  std::uint32_t value;
  asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(global) : "memory");
  return value;
}

__device__ __forceinline__ int2 load_fresh_pair(const void* global) {
  int2 pair;
  asm volatile("{ .reg .b64 a; ld.relaxed.gpu.global.b64 a, [%2]; mov.b64 {%0, %1}, a; }"
               : "=r"(pair.x), "=r"(pair.y)
               : "l"(global)
               : "memory");
  return pair;
}

__device__ __forceinline__ int4 load_fresh_pairs(const void* global) {
  int4 pairs;
  asm volatile(
      "{ .reg .b64 a, b; ld.relaxed.gpu.global.v2.b64 {a, b}, [%4]; mov.b64 {%0, %1}, a; mov.b64 {%2, %3}, b; }"
      : "=r"(pairs.x), "=r"(pairs.y), "=r"(pairs.z), "=r"(pairs.w)
      : "l"(global)
      : "memory");
  return pairs;
}

__device__ __forceinline__ void store_fresh(int2* global, int2 pair) {
  asm volatile("{ .reg .b64 a; mov.b64 a, {%1, %2}; st.relaxed.gpu.global.b64 [%0], a; }" ::"l"(global), "r"(pair.x),
               "r"(pair.y)
               : "memory");
}

// Adds two counts at once and returns those before, or does nothing if both are 0.
__device__ __forceinline__ int2 add_pair_unless_zero(std::uint64_t* global, int2 pair) {
  asm volatile(
      "{ .reg .pred p; .reg .b64 a; mov.b64 a, {%0, %1}; setp.ne.b64 p, a, 0;"
      " @p atom.relaxed.gpu.global.add.u64 a, [%2], a; mov.b64 {%0, %1}, a; }"
      : "+r"(pair.x), "+r"(pair.y)
      : "l"(global)
      : "memory");
  return pair;
}

// Adds the value of the lane `distance` below, if there is one. The shuffle itself tells, which saves two instructions.
__device__ __forceinline__ int add_from_lane_below(int value, int distance) {
  asm volatile("{ .reg .pred p; .reg .b32 r; shfl.sync.up.b32 r|p, %0, %1, 0, -1; @p add.s32 %0, %0, r; }"
               : "+r"(value)
               : "r"(distance));
  return value;
}

// A store with no branch around it.
__device__ __forceinline__ void store_if(bool wanted, float* global, float value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(static_cast<int>(wanted)),
               "l"(global), "f"(value)
               : "memory");
}

// These round toward zero, and keep subnormals whatever the compiler's flags. The second clamps to 0 .. 1.
__device__ __forceinline__ float multiply_down(float a, float b) {
  float product;
  asm("mul.rz.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

__device__ __forceinline__ float multiply_down_saturated(float a, float b) {
  float product;
  asm("mul.rz.sat.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

// Shared memory that other warps change meanwhile, where an old value does no harm.
__device__ __forceinline__ int peek(int* shared) {
  if (kForSanitizer) return atomicAdd(shared, 0);
  int value;
  asm volatile("ld.shared.s32 %0, [%1];" : "=r"(value) : "r"(shared_address(shared)));
  return value;
}

__device__ __forceinline__ void poke(int* shared, int value) {
  if (kForSanitizer)
    atomicExch(shared, value);
  else
    *shared = value;
}

// max(value, 0) that keeps NaN, which fmaxf would turn into 0.
__device__ __forceinline__ float relu(float value) {
  float result;
  asm("max.NaN.f32 %0, %1, 0f00000000;" : "=f"(result) : "f"(value));
  return result;
}

// These three flush to zero, which saves three instructions each.
__device__ __forceinline__ float exp2(float value) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ __forceinline__ float log2(float value) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

__device__ __forceinline__ float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}

// Byte i of the result is the one that nibble i of `selector` names, or with the nibble's top bit that byte's sign in
// every bit. __byte_perm would spend an instruction on masking the top bits.
__device__ __forceinline__ std::uint32_t permute(std::uint32_t low, std::uint32_t high, std::uint32_t selector) {
  std::uint32_t result;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(result) : "r"(low), "r"(high), "r"(selector));
  return result;
}

__device__ __forceinline__ void prefetch_to_l1(const void* global) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(global));
}

__device__ __forceinline__ void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

// Both are multiples of 16. Cards before sm_90 ignore it.
__device__ __forceinline__ void prefetch_to_l2(const void* global, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes));
#endif
}

inline constexpr int kLineBytes = 128;

// Drops a line from L2 without writing it back, so that it may hold anything afterwards.
__device__ __forceinline__ void discard_line(const void* global) {
  asm volatile("discard.global.L2 [%0], 128;" ::"l"(global) : "memory");
}

template <int kBytes>
__device__ __forceinline__ void copy_async(void* shared, const void* global) {
  static_assert(kBytes == 4 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global) : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(shared)), "l"(global) : "memory");
  }
}

// Copies, or else writes zeros and reads nothing.
template <int kBytes = 16>
__device__ __forceinline__ void copy_async_or_zero(void* shared, const void* global, bool copies) {
  static_assert(kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(static_cast<int>(copies))
                 : "memory");
  } else {
    asm volatile("{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], 8, p; }" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(static_cast<int>(copies))
                 : "memory");
  }
}

__device__ __forceinline__ void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's committed groups of copy_async, but for the newest kPending.
template <int kPending>
__device__ __forceinline__ void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// d += a [16 x 16] * b [16 x 8], float16 operands.
__device__ __forceinline__ void mma_16x8x16(float (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                                            std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with bfloat16 operands.
__device__ __forceinline__ void mma_16x8x16_bfloat(float (&d)[4], const std::uint32_t (&a)[4], std::uint32_t b0,
                                                   std::uint32_t b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
      "{%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// Loads four 8 x 8 matrices of 16-bit values. Lane l names row l % 8 of matrix l / 8.
template <bool kTransposed = false>
__device__ __forceinline__ uint4 load_matrices(const void* shared_row) {
  uint4 four;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "r"(shared_address(shared_row))
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(four.x), "=r"(four.y), "=r"(four.z), "=r"(four.w)
                 : "r"(shared_address(shared_row))
                 : "memory");
  }
  return four;
}

}  // namespace kvsieve::ptx

// Lets one function serve the CPU back end and the CUDA kernels.
#pragma once

#ifdef __CUDACC__
#define KVSIEVE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define KVSIEVE_HOST_DEVICE inline
#endif

// Before a loop over an array that a GPU must keep in registers, and before one that would only grow longer.
#ifdef __CUDA_ARCH__
#define KVSIEVE_UNROLL _Pragma("unroll")
#define KVSIEVE_ROLLED _Pragma("unroll 1")
#else
#define KVSIEVE_UNROLL
#define KVSIEVE_ROLLED
#endif

namespace kvsieve {

template <class T>
KVSIEVE_HOST_DEVICE constexpr T ceil_div(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <class T>
KVSIEVE_HOST_DEVICE constexpr T round_up(T value, T multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <class T>
KVSIEVE_HOST_DEVICE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}

template <class T>
KVSIEVE_HOST_DEVICE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

}  // namespace kvsieve

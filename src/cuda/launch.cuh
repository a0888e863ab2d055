// Launches a kernel so that its prologue overlaps the end of the kernel before it.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

#include "cuda/runtime.h"

namespace kvsieve::gpu {

struct LaunchShape {
  int blocks = 1;
  int threads = 1;
  std::size_t shared_bytes = 0;
  int cluster_blocks = 0;  // needs sm_90; 0 for no clusters
};

// Lets a kernel's launches have this much shared memory, or all that the device has.
template <auto kKernel, std::size_t kMaxSharedBytes>
void allow_shared_bytes(const DeviceFacts& device) {
  static std::atomic<std::uint64_t> prepared_devices{0};
  const std::uint64_t bit = device.index < 64 ? std::uint64_t{1} << device.index : 0;
  if ((prepared_devices.load(std::memory_order_acquire) & bit) != 0) return;
  const auto limit = static_cast<int>(std::min(kMaxSharedBytes, device.max_shared_bytes));
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "raising a kernel's shared memory limit");
  prepared_devices.fetch_or(bit, std::memory_order_release);
}

// A dependent launch as the runtime takes it.
class LaunchConfig {
 public:
  LaunchConfig(const DeviceFacts& device, LaunchShape shape, void* stream) {
    attributes_[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes_[0].val.programmaticStreamSerializationAllowed = 1;
    attributes_[1].id = cudaLaunchAttributeClusterDimension;
    attributes_[1].val.clusterDim = {static_cast<unsigned>(shape.cluster_blocks), 1, 1};
    config_.gridDim = dim3(shape.blocks);
    config_.blockDim = dim3(shape.threads);
    config_.dynamicSmemBytes = shape.shared_bytes;
    config_.stream = static_cast<cudaStream_t>(stream);
    config_.attrs = attributes_;
    config_.numAttrs = device.compute_capability < 90 ? 0 : (shape.cluster_blocks > 0 ? 2 : 1);
  }
  LaunchConfig(const LaunchConfig&) = delete;

  [[nodiscard]] const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  cudaLaunchAttribute attributes_[2] = {};
  cudaLaunchConfig_t config_ = {};
};

// The kernel must call ptx::wait_for_earlier_kernels() before it touches global memory. `kMaxSharedBytes` bounds the
// shared memory of all its launches.
template <auto kKernel, std::size_t kMaxSharedBytes = 0, class... Args>
void launch_dependent(const DeviceFacts& device, LaunchShape shape, void* stream, const Args&... args) {
  if constexpr (kMaxSharedBytes > 0) allow_shared_bytes<kKernel, kMaxSharedBytes>(device);
  check(cudaLaunchKernelEx(LaunchConfig(device, shape, stream).get(), kKernel, args...), "launching a kernel");
}

// Stops the compiler from dropping a read that only warms a cache.
__device__ __forceinline__ void keep(std::uint32_t value) {
  if (value == 0x9e3779b9U) __nanosleep(0);
}

// Brings a kernel's parameters into the constant cache, while it waits for the kernel before.
template <class Params>
__device__ __forceinline__ void touch_parameters(const Params& params) {
  std::uint32_t any = 0;
#pragma unroll
  for (std::size_t i = 0; i < sizeof(Params) / 4; i += 16) any |= reinterpret_cast<const std::uint32_t*>(&params)[i];
  keep(any);
}

template <class Storage>
__device__ __forceinline__ Storage& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared_bytes[];
  return *reinterpret_cast<Storage*>(dynamic_shared_bytes);
}

}  // namespace kvsieve::gpu

// Host-side access to the CUDA runtime: errors, device facts and what a launch needs. Only in builds with CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <atomic>
#include <cstddef>

#include "kvsieve/route.h"

namespace kvsieve::gpu {

// Throws std::runtime_error naming `what` unless `status` is cudaSuccess.
void check(cudaError_t status, const char* what);

// One of the driver's functions, as of CUDA 12.0. It is looked up at run time, so that the library loads on machines
// without a driver.
void* driver_function(const char* name);

struct DeviceFacts : CardFacts {
  int index = 0;
};

// Queried once for each device; safe from any thread and during graph capture.
const DeviceFacts& device_facts(int index);
const DeviceFacts& current_device_facts();

// A number from 0 on that is worked out once for each device. Threads that race all get the same one.
class PerDevice {
 public:
  template <class Find>
  int get(const DeviceFacts& device, Find find) {
    if (device.index >= kKnownDevices) return find();
    std::atomic<int>& entry = successors_[device.index];
    if (entry.load(std::memory_order_acquire) == 0) entry.store(find() + 1, std::memory_order_release);
    return entry.load(std::memory_order_relaxed) - 1;
  }

 private:
  static constexpr int kKnownDevices = 64;
  std::array<std::atomic<int>, kKnownDevices> successors_{};
};

// Raises a kernel's limit of shared memory, unless that is 0. Returns the architecture that its code was compiled for.
int load_kernel(const DeviceFacts& device, const void* kernel, std::size_t max_shared_bytes);

struct LaunchShape {
  int blocks = 1;
  int threads = 1;
  std::size_t shared_bytes = 0;
  int cluster_blocks = 0;  // only in a dependent launch; 0 for no clusters
};

// A launch as the runtime takes it.
class LaunchConfig {
 public:
  LaunchConfig(LaunchShape shape, void* stream, bool is_dependent);
  LaunchConfig(const LaunchConfig&) = delete;
  LaunchConfig& operator=(const LaunchConfig&) = delete;

  [[nodiscard]] const cudaLaunchConfig_t* get() const { return &config_; }

 private:
  std::array<cudaLaunchAttribute, 2> attributes_{};
  cudaLaunchConfig_t config_{};
};

}  // namespace kvsieve::gpu

// Host-side access to the CUDA runtime: errors and device facts. Only in builds with CUDA.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <string>

namespace kvsieve::gpu {

// Throws std::runtime_error naming `what` unless `status` is cudaSuccess.
void check(cudaError_t status, const char* what);

// One of the driver's functions, as of CUDA 12.0. It is looked up at run time, so that the library loads on machines
// without a driver.
void* driver_function(const char* name);

struct DeviceFacts {
  int index = 0;
  std::string name;
  int compute_capability = 0;  // 90 for sm_90
  int num_sms = 0;
  std::size_t max_shared_bytes = 0;  // of a block
};

// Queried once for each device; safe from any thread and during graph capture.
const DeviceFacts& device_facts(int index);
const DeviceFacts& current_device_facts();

}  // namespace kvsieve::gpu

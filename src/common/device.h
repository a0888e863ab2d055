// Where a call runs: the choice of a back end, and the device that is current meanwhile. Needs no CUDA header.
#pragma once

#include <cstdint>

#include "kvsieve/tensor.h"

namespace kvsieve {

// GPU functions are named only under `if constexpr (kWithCuda)`, so a build without them still links.
inline constexpr bool kWithCuda = KVSIEVE_WITH_CUDA != 0;

enum class Backend : std::uint8_t { kCpu, kPortable, kHopper };

// Follows the device and KVSIEVE_BACKEND. Throws ValueError if this build or this GPU cannot serve.
Backend choose_backend(const char* call, Device device);

// The same choice for a GPU's compute capability, such as 90, and the switch's value, which may be null.
Backend choose_gpu_backend(const char* call, int compute_capability, const char* forced);

// Makes a CUDA device current until the end of the scope. Does nothing for the CPU.
class DeviceGuard {
 public:
  explicit DeviceGuard(Device device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  int index_;
  int previous_;
};

}  // namespace kvsieve

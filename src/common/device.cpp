#include "common/device.h"

#include <cstdlib>
#include <string_view>

#include "common/checks.h"
#include "common/cuda_calls.h"

namespace kvsieve {

Backend choose_gpu_backend(const char* call, int compute_capability, const char* forced) {
  const int major = compute_capability / 10;
  const int minor = compute_capability % 10;
  if (major < 8) fail(call, "the GPU has compute capability ", major, ".", minor, ", expected 8.0 (Ampere) or later");

  const bool is_hopper = compute_capability == 90;
  const std::string_view wanted = forced != nullptr ? forced : "";
  if (wanted.empty()) return is_hopper ? Backend::kHopper : Backend::kPortable;
  if (wanted == "portable") return Backend::kPortable;
  if (wanted != "hopper") fail(call, "KVSIEVE_BACKEND is '", wanted, "', expected hopper or portable");
  if (!is_hopper) {
    fail(call, "KVSIEVE_BACKEND=hopper needs compute capability 9.0, but the GPU has ", major, ".", minor);
  }
  return Backend::kHopper;
}

Backend choose_backend(const char* call, Device device) {
  if (device.type == DeviceType::kCpu) return Backend::kCpu;
  if constexpr (kWithCuda) {
    return choose_gpu_backend(call, gpu::compute_capability(device.index), std::getenv("KVSIEVE_BACKEND"));
  }
  fail(call, "got device ", to_string(device),
       ", but kvsieve was built without CUDA, for the CPU alone: install it again with nvcc 12.1 or later on PATH");
}

DeviceGuard::DeviceGuard(Device device) : index_(device.index), previous_(device.index) {
  if constexpr (kWithCuda) {
    if (device.type == DeviceType::kCuda) previous_ = gpu::enter_device(index_);
  }
}

DeviceGuard::~DeviceGuard() {
  if constexpr (kWithCuda) {
    if (previous_ != index_) gpu::return_to_device(previous_);
  }
}

}  // namespace kvsieve

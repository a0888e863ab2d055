#include "cuda/runtime.h"

#include <mutex>
#include <stdexcept>
#include <vector>

#include "base/checks.h"

namespace kvsieve::gpu {
namespace {

struct LazyFacts {
  std::once_flag once;
  DeviceFacts facts;
};

int device_count() {
  int count = 0;
  check(cudaGetDeviceCount(&count), "cudaGetDeviceCount");
  return count;
}

DeviceFacts query_facts(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "cudaGetDeviceProperties");
  return {.index = index,
          .name = properties.name,
          .compute_capability = properties.major * 10 + properties.minor,
          .num_sms = properties.multiProcessorCount,
          .max_shared_bytes = properties.sharedMemPerBlockOptin};
}

}  // namespace

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error again
  fail<std::runtime_error>("kvsieve", what, " failed with ", cudaGetErrorName(status), ": ",
                           cudaGetErrorString(status));
}

void* driver_function(const char* name) {
  void* function = nullptr;
#if CUDART_VERSION >= 12050
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault), name);
#else
  check(cudaGetDriverEntryPoint(name, &function, cudaEnableDefault), name);
#endif
  if (function == nullptr) fail<std::runtime_error>("kvsieve", "the CUDA driver is too old: it has no ", name);
  return function;
}

const DeviceFacts& device_facts(int index) {
  static std::vector<LazyFacts> devices(device_count());
  check_range("kvsieve", "the CUDA device index", index, 0, static_cast<int>(devices.size()) - 1);
  LazyFacts& device = devices[index];
  std::call_once(device.once, [&] { device.facts = query_facts(index); });
  return device.facts;
}

const DeviceFacts& current_device_facts() {
  int index = 0;
  check(cudaGetDevice(&index), "cudaGetDevice");
  return device_facts(index);
}

}  // namespace kvsieve::gpu

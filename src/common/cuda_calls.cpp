#include "common/cuda_calls.h"

#include "common/cuda_device.h"

namespace kvsieve::gpu {

int compute_capability(int device_index) { return device_facts(device_index).compute_capability; }
int num_sms(int device_index) { return device_facts(device_index).num_sms; }

int enter_device(int device_index) {
  // A new thread reports device 0 but has no context until it sets a device, and driver calls need one.
  thread_local bool has_context = false;
  int previous = 0;
  check(cudaGetDevice(&previous), "cudaGetDevice");
  if (previous != device_index || !has_context) check(cudaSetDevice(device_index), "cudaSetDevice");
  has_context = true;
  return previous;
}

void return_to_device(int device_index) noexcept { cudaSetDevice(device_index); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void copy_to_host(void* host, const void* device, std::size_t bytes, void* stream) {
  auto* const cuda_stream = static_cast<cudaStream_t>(stream);
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, cuda_stream), "cudaMemcpyAsync");
  check(cudaStreamSynchronize(cuda_stream), "cudaStreamSynchronize");
}

}  // namespace kvsieve::gpu

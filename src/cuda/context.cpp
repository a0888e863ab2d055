#include "cuda/context.h"

#include <cudaTypedefs.h>

#include "cuda/runtime.h"

namespace kvsieve::gpu {
namespace {

struct ContextCalls {
  PFN_cuCtxGetCurrent_v4000 get = reinterpret_cast<PFN_cuCtxGetCurrent_v4000>(driver_function("cuCtxGetCurrent"));
  PFN_cuCtxSetCurrent_v4000 set = reinterpret_cast<PFN_cuCtxSetCurrent_v4000>(driver_function("cuCtxSetCurrent"));
};

const ContextCalls& context_calls() {
  static const ContextCalls calls;
  return calls;
}

}  // namespace

const CardFacts& card_facts(int device_index) { return device_facts(device_index); }

// cudaSetDevice cannot undo itself: going back to a new thread's device 0 would make a context there.
std::optional<void*> enter_device(int device_index) {
  CUcontext context = nullptr;
  context_calls().get(&context);
  if (context != nullptr && current_device_facts().index == device_index) return std::nullopt;
  check(cudaSetDevice(device_index), "cudaSetDevice");
  return context;
}

void return_to_context(void* context) noexcept { context_calls().set(static_cast<CUcontext>(context)); }

bool is_capturing(void* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(static_cast<cudaStream_t>(stream), &status), "cudaStreamIsCapturing");
  return status != cudaStreamCaptureStatusNone;
}

void wait_for(void* stream) {
  check(cudaStreamSynchronize(static_cast<cudaStream_t>(stream)), "cudaStreamSynchronize");
}

void copy_to_host(void* host, const void* device, std::size_t bytes, void* stream) {
  check(cudaMemcpyAsync(host, device, bytes, cudaMemcpyDeviceToHost, static_cast<cudaStream_t>(stream)),
        "cudaMemcpyAsync");
  wait_for(stream);
}

}  // namespace kvsieve::gpu

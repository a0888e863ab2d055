// Maps the word for faults into the GPUs' address space.
#include "base/faults.h"
#include "cuda/runtime.h"

namespace kvsieve::gpu {
namespace {

std::uint64_t* map_word() {
  // A graph capture forbids the registration unless the thread says that it does not matter to the graph.
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode), "relaxing the capture mode");
  const cudaError_t status =
      cudaHostRegister(&reported_fault(), sizeof(std::uint64_t), cudaHostRegisterPortable | cudaHostRegisterMapped);
  check(cudaThreadExchangeStreamCaptureMode(&mode), "restoring the capture mode");
  check(status, "cudaHostRegister");
  void* address = nullptr;
  check(cudaHostGetDevicePointer(&address, &reported_fault(), 0), "cudaHostGetDevicePointer");
  return static_cast<std::uint64_t*>(address);
}

}  // namespace

// With unified addressing, every device sees portable memory at one address.
std::uint64_t* fault_address() {
  static std::uint64_t* const address = map_word();
  return address;
}

}  // namespace kvsieve::gpu

// Host memory as a device sees it.
#include "cuda/runtime.h"
#include "swap/backends.h"

namespace kvsieve::gpu {
namespace {

std::uint8_t* mapped_byte(const std::uint8_t* host) {
  cudaPointerAttributes attributes{};
  check(cudaPointerGetAttributes(&attributes, host), "cudaPointerGetAttributes");
  const bool is_mapped = attributes.type == cudaMemoryTypeHost || attributes.type == cudaMemoryTypeManaged;
  return is_mapped ? static_cast<std::uint8_t*>(attributes.devicePointer) : nullptr;
}

}  // namespace

// Engines register a large pool in several pieces, so only its ends are looked at.
std::uint8_t* mapped_address(const std::uint8_t* host, std::int64_t bytes) {
  std::uint8_t* const first = mapped_byte(host);
  return first != nullptr && mapped_byte(host + bytes - 1) == first + bytes - 1 ? first : nullptr;
}

}  // namespace kvsieve::gpu

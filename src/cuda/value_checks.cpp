#include "cuda/value_checks.h"

#include <cstdlib>
#include <string_view>

#include "base/checks.h"
#include "base/faults.h"
#include "base/portability.h"
#include "cuda/context.h"
#include "cuda/device.h"

namespace kvsieve {

bool should_check_values(const char* call, Device device, const Context& context) {
  const char* const setting = std::getenv("KVSIEVE_CHECK");
  const std::string_view value = setting != nullptr ? setting : "";
  if (value.empty() || value == "0") return false;
  if (value != "1") fail(call, "KVSIEVE_CHECK is '", value, "', expected 0 or 1");
  if constexpr (kWithCuda) {
    if (device.type == DeviceType::kCuda) return !gpu::is_capturing(context.stream);
  }
  return true;
}

void wait_and_raise_fault(const char* call, const Context& context) {
  if constexpr (kWithCuda) gpu::wait_for(context.stream);
  take_reported_fault().raise(call);
}

const void* HostMirror::data(const Tensor& tensor) {
  if (!tensor.given() || tensor.device.type == DeviceType::kCpu) return tensor.data;

  // Copies everything from the lowest element to the highest, gaps included.
  const std::int64_t element_bytes = kvsieve::element_bytes(tensor.dtype);
  std::int64_t bytes_before = 0;
  std::int64_t bytes = element_bytes;
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] == 0) return nullptr;
    const std::int64_t reach = (tensor.shape[dim] - 1) * tensor.strides[dim] * element_bytes;
    bytes += std::abs(reach);
    if (reach < 0) bytes_before -= reach;
  }
  auto* const copy = reinterpret_cast<char*>(copies_.emplace_back(ceil_div<std::int64_t>(bytes, 8)).data());
  if constexpr (kWithCuda) {
    gpu::copy_to_host(copy, static_cast<const char*>(tensor.data) - bytes_before, bytes, stream_);
  }
  return copy + bytes_before;
}

}  // namespace kvsieve

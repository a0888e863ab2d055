// Where a call runs: the choice of a back end, and the device that is current meanwhile. Needs no CUDA header.
#pragma once

#include <cstdint>
#include <optional>

#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// GPU functions are named only under `if constexpr (kWithCuda)`, so a build without them still links.
inline constexpr bool kWithCuda = KVSIEVE_WITH_CUDA != 0;

enum class Backend : std::uint8_t { kCpu, kPortable, kHopper };

// Follows the device and KVSIEVE_BACKEND. Throws ValueError if this build or this GPU cannot serve.
Backend choose_backend(const char* call, Device device);

// The same choice for a GPU's compute capability, such as 90, and the switch's value, which may be null.
Backend choose_gpu_backend(const char* call, int compute_capability, const char* forced);

// For a call on a CUDA device, throws for a fault that an earlier kernel reported, and then makes the device current
// until the end of the scope. Does nothing for the CPU.
class CallScope {
 public:
  CallScope(const char* call, Device device, const Context& context);
  ~CallScope();
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;

 private:
  std::optional<void*> replaced_;  // the CUDA context to go back to, which may be null
};

}  // namespace kvsieve

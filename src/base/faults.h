// Faults that only a kernel can see, since they lie in the values of tensors. A GPU leaves word of one in host memory,
// where the next call finds it without waiting for the stream.
#pragma once

#include <cstdint>

#include "base/portability.h"

namespace kvsieve {

enum class FaultKind : std::uint8_t {
  kNone,
  kPositionPastRope,
  kPositionPastTable,
  kPositionsNotConsecutive,
  kLineOutsideState,
  kSharedStateLine,
  kStateLacksTokens,
  kStaleSwapLine,
};

// It fits one word, so that a GPU writes all of it at once.
class Fault {
 public:
  Fault() = default;
  KVSIEVE_HOST_DEVICE explicit Fault(std::uint64_t word) : word_(word) {}

  // `row` is below 2^28. `value` is what the message quotes: a position, or a line of a state.
  KVSIEVE_HOST_DEVICE Fault(FaultKind kind, int row, int value)
      : word_(std::uint64_t{static_cast<std::uint8_t>(kind)} << 60 | static_cast<std::uint64_t>(row) << 32 |
              static_cast<std::uint32_t>(value)) {}

  KVSIEVE_HOST_DEVICE explicit operator bool() const { return word_ != 0; }

  // By a GPU thread, to the address that gpu::fault_address gave. Does nothing if there is no fault.
  KVSIEVE_HOST_DEVICE void report(std::uint64_t* address) const {
    if (word_ != 0) *static_cast<volatile std::uint64_t*>(address) = word_;
  }

  // Throws ValueError if there is a fault.
  void raise(const char* call) const;

  // The same for one that a GPU reported, which `call` only found.
  void raise_from_earlier(const char* call) const;

 private:
  std::uint64_t word_ = 0;
};

// Where GPUs leave the latest fault. It is on a page of its own, which is mapped for them at the first use.
std::uint64_t& reported_fault();

bool has_reported_fault();
Fault take_reported_fault();

namespace gpu {
// Where the current device sees reported_fault(). Safe during graph capture.
std::uint64_t* fault_address();
}  // namespace gpu

}  // namespace kvsieve

// KVSIEVE_CHECK=1 for the store calls.
#pragma once

#include <cstdint>

#include "base/checks.h"
#include "base/index_array.h"
#include "cuda/value_checks.h"

namespace kvsieve {

// Throws for the first slot but -1 that a back end would skip. `slots` is the checked form of `tensor`.
inline void check_slots(const char* call, const Tensor& tensor, IndexArray slots, int num_slots,
                        const Context& context) {
  HostMirror host(context);
  slots.data = host.data(tensor);
  for (std::int64_t row = 0; row < tensor.shape[0]; ++row) {
    if (slots[row] >= -1 && slots[row] < num_slots) continue;
    fail(call, "row ", row, ": slots[", row, "] is ", slots[row], ", expected -1 or one of the cache's ", num_slots,
         " slots");
  }
}

}  // namespace kvsieve

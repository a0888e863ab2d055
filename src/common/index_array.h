// A caller's int32 or int64 array.
#pragma once

#include <cstdint>

#include "common/portability.h"

namespace kvsieve {

struct IndexArray {
  const void* data = nullptr;  // null for an optional argument that is left out
  std::int64_t stride = 1;     // in elements
  bool is_int64 = false;

  KVSIEVE_HOST_DEVICE std::int64_t operator[](std::int64_t i) const {
    return is_int64 ? static_cast<const std::int64_t*>(data)[i * stride]
                    : static_cast<const std::int32_t*>(data)[i * stride];
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const void* address(std::int64_t i) const { return shifted(i * stride).data; }

  // The same array, starting `elements` further on in memory.
  [[nodiscard]] KVSIEVE_HOST_DEVICE IndexArray shifted(std::int64_t elements) const {
    return {static_cast<const char*>(data) + elements * (is_int64 ? 8 : 4), stride, is_int64};
  }
};

}  // namespace kvsieve

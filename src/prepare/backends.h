// The back ends of store_keys. Arguments are checked, there is at least one key, and on CUDA the device is current.
#pragma once

#include <cstdint>

#include "common/index_array.h"
#include "common/paged_cache.h"
#include "common/portability.h"
#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

struct StoreParams {
  PagedCache cache;
  int num_keys = 0;

  // [num_keys, kHeadDim] in float32, float16 or bfloat16; strides in elements.
  const void* keys = nullptr;
  DType keys_dtype = DType::kFloat32;
  std::int64_t key_stride = 0;
  std::int64_t value_stride = 0;

  IndexArray slots;
  ScaleRounding rounding = ScaleRounding::kNone;

  // Where a key goes, or -1 if that is outside the cache.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int slot(std::int64_t key) const {
    const std::int64_t given = slots[key];
    return given >= 0 && given < (std::int64_t{cache.num_pages} << cache.page_shift) ? static_cast<int>(given) : -1;
  }
};

namespace cpu {
void store_keys(const StoreParams& params, const Context& context);
}  // namespace cpu

namespace gpu {
void store_keys(const StoreParams& params, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

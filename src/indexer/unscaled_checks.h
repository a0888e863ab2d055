// The one reading of keys without scales.
#pragma once

#include "base/checks.h"
#include "kvsieve/cache.h"
#include "paging/paged_rows.h"

namespace kvsieve {

// False for what can only be meant as a cache with scales.
bool is_unscaled_cache(const Tensor& cache);

// These fill in `cache` and `unscaled`.
void check_unscaled_cache(Argument cache, CacheLayout layout, IndexerParams& params);
void check_unscaled_flat_keys(Argument keys, IndexerParams& params);

}  // namespace kvsieve

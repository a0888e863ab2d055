// store_keys: checks the arguments, then hands them to a back end.
#include "base/checks.h"
#include "base/overlap.h"
#include "cache/backends.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/cache_checks.h"
#include "kvsieve/cache.h"
#include "kvsieve/limits.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "store_keys";

StoreParams check_arguments(const Tensor& cache, const Tensor& keys, const Tensor& slots, ScaleRounding rounding,
                            CacheLayout layout) {
  const Argument pool(kCall, "cache", cache);
  const PagedCache pages = check_cache(pool, layout);
  const Argument values = pool.sibling("keys", keys).floats().shape({"n", key_dim(pages.format)});
  return {.cache = pages,
          .num_keys = values.count(0, kMaxRows, "keys"),
          .keys = keys.data,
          .keys_dtype = keys.dtype,
          .key_stride = values.stride(0),
          .value_stride = values.stride(1),
          .slots = pool.sibling("slots", slots).indices().shape_or_column({values.size(0)}, &values).index_array(),
          .rounding = rounding};
}

}  // namespace

void store_keys(const Tensor& cache, const Tensor& keys, const Tensor& slots, ScaleRounding rounding,
                const Context& context, CacheLayout layout) {
  const StoreParams params = check_arguments(cache, keys, slots, rounding, layout);
  check_apart(kCall, {{"cache", cache}}, {{"keys", keys}, {"slots", slots}});
  const Backend backend = choose_backend(kCall, cache.device);

  const CallScope scope(kCall, cache.device, context);
  if (should_check_values(kCall, cache.device, context)) {
    check_slots(kCall, slots, params.cache.num_pages * params.cache.page_size(), context);
  }
  if (params.num_keys == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::store_keys(params, context);
  }
  cpu::store_keys(params, context);
}

}  // namespace kvsieve

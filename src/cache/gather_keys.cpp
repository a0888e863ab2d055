// gather_keys: checks the arguments, then hands them to a back end.
#include "base/checks.h"
#include "base/overlap.h"
#include "cache/backends.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/cache_checks.h"
#include "kvsieve/cache.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "gather_keys";

Paging paging_of(const GatherInputs& inputs) {
  return {"key_indptr", inputs.key_indptr, inputs.block_table, inputs.table_rows};
}

GatherParams check_arguments(const GatherInputs& inputs, const Tensor& keys, const Tensor& scales) {
  GatherParams params;
  const Argument pool(kCall, "cache", inputs.cache);
  params.source.cache = check_cache(pool, inputs.layout);

  // The bytes are copied as they are, so an FP8 cache fills keys of either 8-bit format.
  const KeyFormat stored = params.source.cache.format;
  const auto fits = [&]<class Format>(Format) {
    return Format::kBytes == key_bytes(stored) && Format::Code::kDType == keys.dtype;
  };
  const KeyFormat format = KeyFormats::find(fits).value_or(stored);
  const Argument flat_keys = pool.sibling("keys", keys);
  Argument flat_scales = pool.sibling("scales", scales);
  params.flat = check_flat_keys(flat_keys, flat_scales, format);
  flat_scales.disjoint("scales", 1);

  params.source.num_rows = params.flat.num_pages;
  pool.sibling("key_indptr", inputs.key_indptr).indices();  // not optional here
  check_paging(pool, paging_of(inputs), params.source);
  return params;
}

void check_requests(const GatherInputs& inputs, IndexerParams source, const Context& context) {
  HostMirror host(context);
  mirror_paging(kCall, paging_of(inputs), host, source);
  for (int request = 0; request < source.num_requests; ++request) {
    const int length = static_cast<int>(source.q_indptr[request + 1] - source.q_indptr[request]);
    if (length > source.max_length) {
      fail(kCall, "request ", request, ": key_indptr gives it ", length, " keys, expected 0 to ", source.max_length);
    }
    check_pages(kCall, source, request, length, "request", request);
  }
}

}  // namespace

void gather_keys(const GatherInputs& inputs, const Tensor& keys, const Tensor& scales, const Context& context) {
  const GatherParams params = check_arguments(inputs, keys, scales);
  check_apart(kCall, {{"keys", keys}, {"scales", scales}},
              {{"cache", inputs.cache},
               {"block_table", inputs.block_table},
               {"key_indptr", inputs.key_indptr},
               {"table_rows", inputs.table_rows}});
  const Device device = inputs.cache.device;
  const Backend backend = choose_backend(kCall, device);

  const CallScope scope(kCall, device, context);
  if (should_check_values(kCall, device, context)) check_requests(inputs, params.source, context);
  if (params.flat.num_pages == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::gather_keys(params, context);
  }
  cpu::gather_keys(params, context);
}

}  // namespace kvsieve

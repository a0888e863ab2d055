// The functions that python/kvsieve/_cache_ops.py calls. Each reads its arguments in the order of that file.
#include <cstdint>

#include "binding/ffi.h"
#include "kvsieve/cache.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve::ffi {
namespace {

TVMFFIAny gather_keys(Arguments& arguments) {
  const GatherInputs inputs{.cache = arguments.tensor(),
                            .block_table = arguments.tensor(),
                            .key_indptr = arguments.tensor(),
                            .table_rows = arguments.tensor(),
                            .layout = arguments.layout()};
  const Tensor keys = arguments.tensor();
  const Tensor scales = arguments.tensor();
  kvsieve::gather_keys(inputs, keys, scales, arguments.context(inputs.cache.device));
  return none();
}

TVMFFIAny store_keys(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor keys = arguments.tensor();
  const Tensor slots = arguments.tensor();
  const ScaleRounding rounding = arguments.scale_rounding();
  const CacheLayout cache_layout = arguments.layout();
  kvsieve::store_keys(cache, keys, slots, rounding, arguments.context(cache.device), cache_layout);
  return none();
}

TVMFFIAny store_mla_tokens(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor ckv = arguments.tensor();
  const Tensor kpe = arguments.tensor();
  const Tensor slots = arguments.tensor();
  const ScaleRounding rounding = arguments.scale_rounding();
  kvsieve::store_mla_tokens(cache, ckv, kpe, slots, rounding, arguments.context(cache.device));
  return none();
}

TVMFFIAny gather_mla_tokens(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor slots = arguments.tensor();
  const Tensor out = arguments.tensor();
  kvsieve::gather_mla_tokens(cache, slots, out, arguments.context(cache.device));
  return none();
}

TVMFFIAny read_pages(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor page_ids = arguments.tensor();
  kvsieve::read_pages(cache, page_ids, arguments.context(cache.device));
  return none();
}

TVMFFIAny check_cache_size(Arguments& arguments) {
  const std::int64_t num_pages = arguments.integer();
  cache_shape(num_pages, arguments.integer());
  return none();
}

TVMFFIAny check_mla_cache_size(Arguments& arguments) {
  const std::int64_t num_pages = arguments.integer();
  mla_cache_view(num_pages, arguments.integer());
  return none();
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(gather_keys)
KVSIEVE_FFI_EXPORT(store_keys)
KVSIEVE_FFI_EXPORT(store_mla_tokens)
KVSIEVE_FFI_EXPORT(gather_mla_tokens)
KVSIEVE_FFI_EXPORT(read_pages)
KVSIEVE_FFI_EXPORT(check_cache_size)
KVSIEVE_FFI_EXPORT(check_mla_cache_size)

// The declarations of the calls that fill and read caches.
#include <cstdint>

#include "binding/call.h"
#include "binding/ffi.h"
#include "kvsieve/cache.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve::ffi {
namespace {

void gather_keys(Call& call) {
  const GatherInputs inputs{.cache = call.input("cache"),
                            .block_table = call.indices("block_table"),
                            .key_indptr = call.indices("key_indptr"),
                            .table_rows = call.optional_indices("table_rows"),
                            .layout = call.layout()};
  const Tensor keys = call.output("keys");
  const Tensor scales = call.output("scales");
  call.run(kvsieve::gather_keys, inputs, keys, scales);
}

void store_keys(Call& call) {
  const Tensor cache = call.output("cache");
  const Tensor keys = call.input("keys");
  const Tensor slots = call.indices("slots");
  const ScaleRounding rounding = call.scale_rounding();
  const CacheLayout layout = call.layout();
  call.run([&](const Context& context) { kvsieve::store_keys(cache, keys, slots, rounding, context, layout); });
}

void store_mla_tokens(Call& call) {
  const Tensor cache = call.output("cache");
  const Tensor ckv = call.input("ckv");
  const Tensor kpe = call.optional_input("kpe");
  const Tensor slots = call.indices("slots");
  const ScaleRounding rounding = call.scale_rounding();
  const auto format = call.token_format();
  call.run(
      [&](const Context& context) { kvsieve::store_mla_tokens(cache, ckv, kpe, slots, rounding, context, format); });
}

void gather_mla_tokens(Call& call) {
  const Tensor cache = call.input("cache");
  const Tensor slots = call.indices("slots");
  const Tensor out = call.output("out");
  const auto format = call.token_format();
  call.run([&](const Context& context) { kvsieve::gather_mla_tokens(cache, slots, out, context, format); });
}

void read_pages(Call& call) {
  const Tensor cache = call.input("cache");
  call.run(kvsieve::read_pages, cache, call.indices("page_ids"));
}

PyObject* check_cache_size(Arguments& arguments) {
  const std::int64_t num_pages = arguments.integer();
  cache_shape(num_pages, arguments.integer());
  return none();
}

PyObject* check_mla_cache_size(Arguments& arguments) {
  const std::int64_t num_pages = arguments.integer();
  mla_cache_view(num_pages, arguments.integer());
  return none();
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_CALL(gather_keys)
KVSIEVE_FFI_CALL(store_keys)
KVSIEVE_FFI_CALL(store_mla_tokens)
KVSIEVE_FFI_CALL(gather_mla_tokens)
KVSIEVE_FFI_CALL(read_pages)
KVSIEVE_FFI_EXPORT(check_cache_size)
KVSIEVE_FFI_EXPORT(check_mla_cache_size)

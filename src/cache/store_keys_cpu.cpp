// store_keys on the CPU.
#include <array>

#include "cache/backends.h"
#include "formats/quantise_cpu.h"

namespace kvsieve::cpu {
namespace {

template <class Format>
void store_key(const StoreParams& params, std::int64_t key) {
  const int slot = params.slot(key);
  if (slot < 0) return;

  std::array<float, Format::kDim> values{};
  for (int i = 0; i < Format::kDim; ++i) {
    values[i] = load_value(params.keys, params.keys_dtype, key * params.key_stride + i * params.value_stride);
  }
  store_codes<Format>(values.data(), params.rounding, params.cache.place(slot));
}

}  // namespace

void store_keys(const StoreParams& params, const Context& context) {
  KeyFormats::with(params.cache.format, [&]<StoredKey Format>(Format) {
    store_in_parallel(params.num_keys, context, [&](std::int64_t key) { store_key<Format>(params, key); });
  });
}

}  // namespace kvsieve::cpu

// gather_keys on the CPU.
#include <algorithm>
#include <cstring>

#include "cache/backends.h"
#include "cpu/threads.h"

namespace kvsieve::cpu {
namespace {

constexpr std::int64_t kKeysPerTask = 4096;

void gather_key(const GatherParams& params, int key) {
  const PagedCache& cache = params.source.cache;
  const int num_bytes = value_bytes(cache.format);
  std::uint8_t* const values = params.flat.values(key);
  const int slot = params.slot(key);
  if (slot < 0) {
    std::memset(values, 0, num_bytes);
    std::memcpy(params.flat.scale(key), &kNoKeyScale, kScaleBytes);
    return;
  }

  const std::uint8_t* chunk = cache.values(slot);
  for (int byte = 0; byte < num_bytes; byte += kChunkBytes, chunk += cache.chunk_stride()) {
    std::memcpy(values + byte, chunk, kChunkBytes);
  }
  std::memcpy(params.flat.scale(key), cache.scale(slot), kScaleBytes);
}

}  // namespace

void gather_keys(const GatherParams& params, const Context& context) {
  const std::int64_t num_keys = params.flat.num_pages;
  parallel_for(ceil_div(num_keys, kKeysPerTask), context.num_threads, [&](std::int64_t task) {
    const std::int64_t end = std::min((task + 1) * kKeysPerTask, num_keys);
    for (std::int64_t key = task * kKeysPerTask; key < end; ++key) gather_key(params, static_cast<int>(key));
  });
}

}  // namespace kvsieve::cpu

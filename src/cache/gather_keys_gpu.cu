// gather_keys on sm_80 and later: each lane finds the slot of one key, and then the warp copies its 32 keys together.
#include "cache/backends.h"
#include "cuda/launch.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kLanes = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFFU;
constexpr int kKeysPerBlock = 128;

// Moves as one load and one store, or as four.
template <int kAlignment>
struct alignas(kAlignment) Chunk {
  std::uint32_t words[kChunkBytes / 4];
};

template <int kChunksPerKey, int kAlignment>
__global__ void __launch_bounds__(kKeysPerBlock) gather_keys_kernel(const GatherParams params) {
  constexpr int kKeysPerStep = kLanes / kChunksPerKey;
  const PagedCache& cache = params.source.cache;
  const int num_keys = params.flat.num_pages;
  const int lane = static_cast<int>(threadIdx.x % kLanes);
  const int own_key = static_cast<int>(blockIdx.x * kKeysPerBlock + threadIdx.x);
  const int own_slot = params.slot(own_key);  // -1 past the last key

  // All loads come before the first store, so that they are in flight together.
  const int chunk = lane % kChunksPerKey;
  Chunk<kAlignment> chunks[kChunksPerKey] = {};
#pragma unroll
  for (int step = 0; step < kChunksPerKey; ++step) {
    const int slot = __shfl_sync(kAllLanes, own_slot, step * kKeysPerStep + lane / kChunksPerKey);
    if (slot < 0) continue;
    chunks[step] = *reinterpret_cast<const Chunk<kAlignment>*>(cache.values(slot) + chunk * cache.chunk_stride());
  }
  const std::uint32_t scale = own_slot < 0 ? kNoKeyScale : *reinterpret_cast<std::uint32_t*>(cache.scale(own_slot));

#pragma unroll
  for (int step = 0; step < kChunksPerKey; ++step) {
    const int key = own_key - lane + step * kKeysPerStep + lane / kChunksPerKey;
    if (key < num_keys) reinterpret_cast<Chunk<kAlignment>*>(params.flat.page(key))[chunk] = chunks[step];
  }
  if (own_key < num_keys) *reinterpret_cast<std::uint32_t*>(params.flat.scale(own_key)) = scale;
}

bool has_aligned_chunks(const PagedCache& cache) {
  return reinterpret_cast<std::uintptr_t>(cache.data) % kChunkBytes == 0 && cache.page_stride_bytes % kChunkBytes == 0;
}

}  // namespace

void gather_keys(const GatherParams& params, const Context& context) {
  const bool aligned = has_aligned_chunks(params.source.cache) && has_aligned_chunks(params.flat);
  const auto blocks = static_cast<int>(ceil_div<std::int64_t>(params.flat.num_pages, kKeysPerBlock));
  KeyFormats::with(params.flat.format, [&]<class Format>(Format) {
    constexpr int kChunks = Format::kValueBytes / kChunkBytes;
    const auto kernel = aligned ? gather_keys_kernel<kChunks, kChunkBytes> : gather_keys_kernel<kChunks, 4>;
    launch_in_order(kernel, {blocks, kKeysPerBlock}, context.stream, params);
  });
}

}  // namespace kvsieve::gpu

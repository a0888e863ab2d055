// Copies tokens between caches on sm_80 and later, either of which may be in host memory. A read over the bus takes
// microseconds, so the pairs are spread over as many warps as the card runs at once, each with a token in flight.
#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "swap/backends.h"

namespace kvsieve::gpu {
namespace {

constexpr int kWarps = 8;
constexpr int kBlocksPerSm = 4;
static_assert(kChunkBytes == sizeof(uint4));
constexpr int kLoads = 3;  // of a lane at once: enough for 576 16-bit values, however they are aligned

// By a whole warp. The lanes line up with the source's 128-byte lines and not with the token, so that no line is
// split between two loads: each would cross the bus as a request of its own.
__device__ __forceinline__ void copy_token(const CachePair& caches, int to, int from) {
  const auto* const source = reinterpret_cast<const uint4*>(caches.from.values_of(from));
  auto* const target = reinterpret_cast<uint4*>(caches.to.values_of(to));
  const int num_chunks = caches.value_bytes / kChunkBytes;
  const auto lead = static_cast<int>(reinterpret_cast<std::uintptr_t>(source) % ptx::kLineBytes) / kChunkBytes;

  const bool moves_scales = Warp::lane() * static_cast<int>(sizeof(uint2)) < caches.rest_bytes;
  uint2 scales{};
  if (moves_scales) scales = reinterpret_cast<const uint2*>(caches.from.rest_of(from))[Warp::lane()];
#pragma unroll 1
  for (int first = -lead; first < num_chunks; first += kLoads * Warp::kThreads) {
    uint4 chunks[kLoads] = {};
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int chunk = first + i * Warp::kThreads + Warp::lane();
      if (chunk >= 0 && chunk < num_chunks) chunks[i] = source[chunk];
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int chunk = first + i * Warp::kThreads + Warp::lane();
      if (chunk >= 0 && chunk < num_chunks) target[chunk] = chunks[i];
    }
  }
  if (moves_scales) reinterpret_cast<uint2*>(caches.to.rest_of(to))[Warp::lane()] = scales;
}

__global__ void __launch_bounds__(kWarps* Warp::kThreads, kBlocksPerSm)
    copy_tokens_kernel(const __grid_constant__ CopyParams params, int items_per_warp) {
  const std::int64_t item = (std::int64_t{blockIdx.x} * kWarps + Warp::index()) * items_per_warp + Warp::lane();
  wait_for_earlier_kernels(params);

  CopyParams::Move own;
  if (Warp::lane() < items_per_warp && item < params.grid.size) own = params.move(static_cast<int>(item));
  for (unsigned pending = __ballot_sync(Warp::kAll, own.to >= 0); pending != 0; pending &= pending - 1) {
    const int lane = __ffs(static_cast<int>(pending)) - 1;
    const int to = Warp::from_lane(own.to, lane);
    copy_token(params.caches, to, Warp::from_lane(own.from, lane));
  }
}

}  // namespace

void copy_tokens(const CopyParams& params, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const std::int64_t items = params.grid.size;
  const std::int64_t resident_warps = std::int64_t{device.num_sms} * kBlocksPerSm * kWarps;
  const std::int64_t per_warp = std::min<std::int64_t>(ceil_div(items, resident_warps), Warp::kThreads);
  const LaunchShape shape{static_cast<int>(ceil_div(items, per_warp * kWarps)), kWarps * Warp::kThreads};
  launch_dependent<copy_tokens_kernel>(device, shape, context.stream, params, static_cast<int>(per_warp));
}

}  // namespace kvsieve::gpu

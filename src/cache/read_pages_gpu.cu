// The read floor: pulls pages into shared memory as fast as the card can, and does nothing with them.
#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cache/read_pages.h"
#include "cuda/launch.cuh"
#include "cuda/ptx/sm90.cuh"
#include "cuda/team.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kRingBytes = 11 * 64 * Fp8Key::kBytes;
constexpr int kMaxInFlight = kRingBytes / (64 * Fp4Key::kBytes);

struct Ring {
  alignas(128) std::uint8_t bytes[kRingBytes];
  ptx::MemoryBarrier landed[kMaxInFlight];
};

// As many bytes are in flight with FP4 pages as with FP8 ones.
KVSIEVE_HOST_DEVICE int pages_in_flight(const PagedCache& cache) {
  return lesser(kMaxInFlight, kRingBytes / bytes_per_page(cache));
}

#if __CUDA_ARCH__ >= 900
// One warp. Each lane keeps one bulk copy in flight, and has the next page id ready for when it lands.
__device__ void read_share(Ring& ring, const PagedCache& cache, const std::int32_t* page_ids, int begin, int end) {
  const int page_bytes = bytes_per_page(cache);
  const int in_flight = pages_in_flight(cache);
  const int lane = Warp::lane();
  if (lane < in_flight) ring.landed[lane].init(1);
  ptx::fence_barrier_init();
  __syncwarp();
  wait_for_earlier_kernels();

  const std::uint64_t policy = ptx::evict_first_policy();
  const auto page_at = [&](int i) { return lane < in_flight && i + lane < end ? page_ids[i + lane] : -1; };
  int page = page_at(begin);
  int parity = 1;
  for (int first = begin; first < end; first += in_flight, parity ^= 1) {
    const int next_page = page_at(first + in_flight);
    for (int turn = 0; turn < in_flight; ++turn) {
      ring.landed[turn].wait(parity);
      __syncwarp();  // every lane has seen this phase end before the next one can
      if (turn != lane) continue;
      const bool valid = page >= 0 && page < cache.num_pages;
      ring.landed[turn].arrive_expecting(valid ? page_bytes : 0);
      if (valid)
        ptx::bulk_copy(ring.bytes + turn * page_bytes, cache.page(page), page_bytes, ring.landed[turn], policy);
    }
    page = next_page;
  }
  if (lane < in_flight) ring.landed[lane].wait(parity);
}
#else
// Each warp copies one page at a time.
__device__ void read_share(Ring& ring, const PagedCache& cache, const std::int32_t* page_ids, int begin, int end) {
  const int page_bytes = bytes_per_page(cache);
  const int in_flight = pages_in_flight(cache);
  for (int i = begin + Warp::index(); i < end; i += in_flight) {
    const int page = page_ids[i];
    ptx::wait_copies<0>();
    if (page < 0 || page >= cache.num_pages) continue;
    for (int offset = 16 * Warp::lane(); offset < page_bytes; offset += 16 * Warp::kThreads) {
      ptx::copy_async<16>(ring.bytes + Warp::index() * page_bytes + offset, cache.page(page) + offset);
    }
    ptx::commit_copies();
  }
  ptx::wait_copies<0>();
}
#endif

__global__ void read_pages_kernel(PagedCache cache, const std::int32_t* page_ids, int count, int share) {
  const int begin = static_cast<int>(blockIdx.x) * share;
  read_share(dynamic_shared<Ring>(), cache, page_ids, begin, lesser(begin + share, count));
}

}  // namespace

void read_pages(const PagedCache& cache, const std::int32_t* page_ids, int count, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const int share = std::max(ceil_div(count, device.num_sms), 1);
  const int warps = compiled_architecture<read_pages_kernel, sizeof(Ring)>(device) >= 90 ? 1 : pages_in_flight(cache);
  const LaunchShape shape{std::max(ceil_div(count, share), 1), warps * Warp::kThreads, sizeof(Ring)};
  launch_dependent<read_pages_kernel, sizeof(Ring)>(device, shape, context.stream, cache, page_ids, count, share);
}

}  // namespace kvsieve::gpu

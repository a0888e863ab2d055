// The read floor on the CPU: pulls every cache line of the listed pages into a core.
#include <algorithm>
#include <atomic>
#include <cstdint>

#include "base/portability.h"
#include "cache/read_pages.h"
#include "cpu/threads.h"

namespace kvsieve::cpu {
namespace {

constexpr int kCacheLineBytes = 64;
constexpr int kBytesPerTask = 256 << 10;

// One load fetches a whole line, and with few loads more lines are in flight.
unsigned touch_lines(const std::uint8_t* data, int num_bytes) {
  unsigned sum = data[num_bytes - 1];  // the data need not start on a line
  for (int offset = 0; offset < num_bytes; offset += kCacheLineBytes) sum += data[offset];
  return sum;
}

}  // namespace

void read_pages(const PagedCache& cache, const std::int32_t* page_ids, int count, const Context& context) {
  const int page_bytes = bytes_per_page(cache);
  const std::int64_t pages_per_task = ceil_div(kBytesPerTask, page_bytes);
  std::atomic<unsigned> total = 0;  // keeps the loads from being optimised away
  parallel_for(ceil_div<std::int64_t>(count, pages_per_task), context.num_threads, [&](std::int64_t task) {
    const std::int64_t end = std::min<std::int64_t>((task + 1) * pages_per_task, count);
    unsigned sum = 0;
    for (std::int64_t i = task * pages_per_task; i < end; ++i) {
      if (page_ids[i] >= 0 && page_ids[i] < cache.num_pages) sum += touch_lines(cache.page(page_ids[i]), page_bytes);
    }
    total += sum;
  });
}

}  // namespace kvsieve::cpu

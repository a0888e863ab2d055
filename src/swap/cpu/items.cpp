// The swap calls whose items are independent of each other, on the CPU.
#include <algorithm>
#include <cstring>

#include "cpu/threads.h"
#include "swap/backends.h"

namespace kvsieve::cpu {
namespace {

template <class Work>
void for_each_item(const Grid& grid, std::int64_t items_per_task, const Context& context, const Work& work) {
  parallel_for(ceil_div<std::int64_t>(grid.size, items_per_task), context.num_threads, [&](std::int64_t task) {
    const std::int64_t end = std::min<std::int64_t>((task + 1) * items_per_task, grid.size);
    for (std::int64_t item = task * items_per_task; item < end; ++item) work(static_cast<int>(item));
  });
}

}  // namespace

void copy_tokens(const CopyParams& params, const Context& context) {
  constexpr int kTokensPerTask = 1024;
  const CachePair& caches = params.caches;
  for_each_item(params.grid, kTokensPerTask, context, [&](int item) {
    const auto [to, from] = params.move(item);
    if (to < 0) return;
    std::memmove(caches.to.values_of(to), caches.from.values_of(from), caches.value_bytes);
    if (caches.rest_bytes > 0) std::memmove(caches.to.rest_of(to), caches.from.rest_of(from), caches.rest_bytes);
  });
}

// On one thread, since a line may be named twice.
void reset_swap_state(const ResetParams& params, const Context& /*context*/) {
  for (int item = 0; item < params.grid.size; ++item) params.reset(item, 0, 1);
}

void remap_slots(const RemapParams& params, const Context& context) {
  constexpr int kSlotsPerTask = 1 << 15;
  for_each_item(params.grid, kSlotsPerTask, context, [&](int item) { params.remap(item); });
}

}  // namespace kvsieve::cpu

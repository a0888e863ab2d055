// The last keys of `keep` on sm_80 and later, with a block of threads for each row.
#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/keep/last_keys.h"

namespace kvsieve::gpu {
namespace {

__global__ void __launch_bounds__(Team::kThreads) last_keys_kernel(const __grid_constant__ LastKeys keys) {
  __shared__ Team::ScanStorage storage;
  wait_for_earlier_kernels(keys);
  const int row = static_cast<int>(blockIdx.x);
  const int length = keys.indexer.length(row);
  if (!keys.may_be_missing(row, length)) return;

  const TableLine line = keys.indexer.table_line(row);
  int written = 0;
#pragma unroll 1
  for (int first = 0; first < keys.count; first += Team::kThreads) {
    const int back = first + Team::thread();
    const int position = length - 1 - back;
    const int slot = back < keys.count ? line.slot(keys.indexer.cache, position) : -1;
    Team::sync();  // the last scan is read
    const Team::Scan scan = Team::exclusive_sum(storage, slot >= 0);
    if (slot >= 0) keys.write(row, written + scan.before, slot, position);
    written += scan.total;
  }
}

}  // namespace

void write_last_keys(const LastKeys& keys, const Context& context) {
  launch_dependent<last_keys_kernel>(current_device_facts(), {keys.indexer.num_rows, Team::kThreads}, context.stream,
                                     keys);
}

}  // namespace kvsieve::gpu

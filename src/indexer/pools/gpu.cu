// The steps around index_topk for pooled keys, on sm_80 and later.
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/pools/rows.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {
namespace {

// A thread for each row.
__global__ void __launch_bounds__(Team::kThreads) count_pools_kernel(const __grid_constant__ PooledRows rows) {
  ptx::let_next_kernel_launch();  // the next kernel is ours
  wait_for_earlier_kernels(rows);
  const unsigned row = blockIdx.x * Team::kThreads + Team::thread();
  if (row < static_cast<unsigned>(rows.indexer.num_rows)) rows.count_pools(static_cast<int>(row));
}

// A block for each row.
__global__ void __launch_bounds__(Team::kThreads) expand_pools_kernel(const __grid_constant__ PooledRows rows) {
  __shared__ std::int32_t pools[kMaxK];
  wait_for_earlier_kernels(rows);
  const int row = static_cast<int>(blockIdx.x);
  int pool = Team::thread() < rows.k ? rows.out.row(row)[Team::thread()] : -1;
  const PooledRows::Tokens tokens = rows.tokens_of(row);
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < rows.k; first += Team::kThreads) {
    const int i = first + Team::thread();
    if (first > 0) pool = i < rows.k ? rows.out.row(row)[i] : -1;
    if (pool >= 0) pools[i] = pool;
    count += Team::sync_count(pool >= 0);  // these picks are copied, and may be overwritten
  }
  rows.expand(row, tokens, pools, count, Team::thread(), Team::kThreads);
}

}  // namespace

void count_pools(const PooledRows& rows, const Context& context) {
  const int blocks = (rows.indexer.num_rows - 1) / Team::kThreads + 1;
  launch_dependent<count_pools_kernel>(current_device_facts(), {blocks, Team::kThreads}, context.stream, rows);
}

void expand_pools(const PooledRows& rows, const Context& context) {
  launch_dependent<expand_pools_kernel>(current_device_facts(), {rows.indexer.num_rows, Team::kThreads}, context.stream,
                                        rows);
}

}  // namespace kvsieve::gpu

// The steps around index_topk for pooled keys, on sm_80 and later.
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/pools/rows.h"

namespace kvsieve::gpu {
namespace {

// A thread for each row.
__global__ void __launch_bounds__(Team::kThreads) count_pools_kernel(const __grid_constant__ PooledRows rows) {
  ptx::let_next_kernel_launch();  // the next kernel is ours
  wait_for_earlier_kernels(rows);
  const unsigned row = blockIdx.x * Team::kThreads + Team::thread();
  if (row < static_cast<unsigned>(rows.indexer.num_rows)) rows.count_pools(static_cast<int>(row));
}

// A block for each row, with room for k pools.
__global__ void __launch_bounds__(Team::kThreads) expand_pools_kernel(const __grid_constant__ PooledRows rows) {
  std::int32_t* pools = &dynamic_shared<std::int32_t>();
  const int row = static_cast<int>(blockIdx.x);
  const auto thread = static_cast<int>(threadIdx.x);
  const auto threads = static_cast<int>(blockDim.x);
  wait_for_earlier_kernels(rows);
#pragma unroll 1
  for (int i = thread; i < rows.k; i += threads) ptx::copy_async<4>(pools + i, rows.out.row(row) + i);
  const PooledRows::Tokens tokens = rows.tokens_of(row);
  ptx::commit_copies();
  ptx::wait_copies<0>();
  __syncthreads();  // the picks are copied, and may be overwritten

  // Nearly every row has all k, or all of its pools.
  int count = lesser(rows.k, rows.pool_size.quotient(tokens.count));
  for (int least = 0; count > 0 && pools[count - 1] < 0;) {
    const int middle = (least + count) / 2;
    pools[middle] < 0 ? count = middle : least = middle + 1;
  }
  rows.expand(row, tokens, [&](int pick) { return pools[pick]; }, count, thread, threads);
}

}  // namespace

void count_pools(const PooledRows& rows, const Context& context) {
  const int blocks = (rows.indexer.num_rows - 1) / Team::kThreads + 1;
  launch_dependent<count_pools_kernel>(current_device_facts(), {blocks, Team::kThreads}, context.stream, rows);
}

void expand_pools(const PooledRows& rows, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  // Small blocks keep more rows in flight.
  const int threads = rows.indexer.num_rows > 4 * device.num_sms ? 128 : Team::kThreads;
  launch_dependent<expand_pools_kernel>(device, {rows.indexer.num_rows, threads, rows.k * sizeof(std::int32_t)},
                                        context.stream, rows);
}

}  // namespace kvsieve::gpu

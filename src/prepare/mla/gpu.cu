// prepare_mla on sm_80 and later. In the first blocks a thread looks for a row's faults, in the next a warp takes a
// token, and in the others four lanes take a query.
#include "cuda/launch.cuh"
#include "prepare/faults.h"
#include "prepare/mla/token.h"
#include "prepare/warp_lanes.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kWarpLanes;
using QueryLanes = WarpLanes<4>;
constexpr int kBlockQueries = kThreads / QueryLanes::kCount;

// Where each kind of block ends.
struct BlockEnds {
  int checking;
  int tokens;
};

template <DType kType>
__global__ void __launch_bounds__(kThreads)
    prepare_mla_kernel(const __grid_constant__ MlaParams params, BlockEnds ends) {
  touch_parameters(params);
  const KeyPaging& batch = params.batch;
  const int block = static_cast<int>(blockIdx.x);
  if (block >= ends.tokens) {
    const int index = (block - ends.tokens) * kBlockQueries + static_cast<int>(threadIdx.x / QueryLanes::kCount);
    if (index < params.num_queries) rotate_query<kType>(QueryLanes(), params, index);
  } else if (block >= ends.checking) {
    const int row = (block - ends.checking) * kWarps + warp_index();
    const auto find = [&](int own) { return find_request(batch, own); };
    if (row < batch.num_rows) prepare_token<kType>(WholeWarp(), params, row, find);
  } else {
    const int row = block * kThreads + static_cast<int>(threadIdx.x);
    wait_for_earlier_kernels();
    if (row < batch.num_rows) row_fault(params.rotation, batch, 1, row).report(params.fault_address);
  }
}

}  // namespace

void prepare_mla(MlaParams params, const Context& context) {
  params.fault_address = fault_address();
  const int rows = params.batch.num_requests > 0 ? params.batch.num_rows : 0;
  const BlockEnds ends{ceil_div(rows, kThreads), ceil_div(rows, kThreads) + ceil_div(rows, kWarps)};
  const LaunchShape shape{ends.tokens + ceil_div(params.num_queries, kBlockQueries), kThreads};
  with_float_type(params.dtype, [&]<DType kType>() {
    launch_dependent<prepare_mla_kernel<kType>>(current_device_facts(), shape, context.stream, params, ends);
  });
}

}  // namespace kvsieve::gpu

// The indexer's preparation on sm_80 and later. One kernel serves all three calls: its first blocks look for faults,
// the next take the keys, whose path is the longest, and the others the queries.
#include "cuda/launch.cuh"
#include "prepare/compressor_gpu.cuh"
#include "prepare/keys.h"
#include "prepare/params.h"
#include "prepare/queries.h"
#include "prepare/route.h"
#include "prepare/warp_lanes.cuh"

namespace kvsieve::gpu {
namespace {

using Block = CompressorBlock<kIndexerPooling>;
constexpr int kThreads = Block::kThreads;
constexpr int kWarps = Block::kWarps;

template <DType kType, TaskKind kKind>
__device__ __forceinline__ void compress(const PrepareParams& params, int index, float (&pooled)[kVectorDim]) {
  const int warp = warp_index();
  if (warp < Block::kPoolingWarps) return Block::pool<kType, kKind>(params.compressor_inputs(), index, warp, pooled);

  const PrepareKeyParams& keys = params.keys;
  const WholeWarp lanes;
  CompressorTask<kType, kIndexerPooling, kKind> task(params.compressor_inputs(), index);
  Rotator<WholeWarp> rotator(lanes, params.rotation);
  lanes.await(task.address(), rotator.address());
  const Normaliser<WholeWarp> normaliser(lanes, keys);
  task.locate([&](int row) { return find_request(keys.batch, row); });
  const PooledKey key = task.key();
  rotator.load(key.rope_position);
  const CachePlace place(keys, key.exists, key.table_line, key.index);
  std::uint8_t* const values = place.values();
  std::uint8_t* const scale = place.scale();
  compute_now(keys.norm_weight, values, scale);
  Block::hand_over();

  if (!place.exists()) return;
  LaneVector<WholeWarp> vector = load_floats(lanes, pooled).widened();
  const float factor = transform_key(normaliser, rotator, {}, vector);
  write_key(lanes, keys, {}, vector, factor, values, scale);
}

template <DType kType>
__device__ __forceinline__ void compress_block(const PrepareParams& params, int block) {
  __shared__ float pooled[kVectorDim];
  with_task<kIndexerPooling>(params.keys.batch, block,
                             [&]<TaskKind kKind>(int index) { compress<kType, kKind>(params, index, pooled); });
}

// A warp takes a key.
template <DType kType>
__device__ __forceinline__ void key_block(const PrepareParams& params, V41Options v41, int block) {
  const int row = block * kWarps + warp_index();
  if (row >= params.keys.batch.num_rows) return;
  prepare_key<kType>(WholeWarp(), params, v41, row, [&](int own) { return find_request(params.keys.batch, own); });
}

// Lanes past the last query repeat it, and write the same bytes, so that every warp stays whole.
template <DType kType, int kLanes>
__device__ __forceinline__ void query_block(const PrepareParams& params, V41Options v41, int block) {
  const int index = block * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes);
  prepare_query<kType>(WarpLanes<kLanes>(), params, v41, lesser(index, params.queries.num_queries - 1));
}

// Where each kind of block ends.
struct BlockEnds {
  int checking;
  int keys;
};

// A call with V41Options has no compressor.
template <DType kType, int kQueryLanes, bool kIsV41>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ PrepareParams params, const BlockEnds ends) {
  touch_parameters(params);
  const int block = static_cast<int>(blockIdx.x);
  const V41Options v41 = kIsV41 ? params.v41 : V41Options{};
  if (block >= ends.keys) return query_block<kType, kQueryLanes>(params, v41, block - ends.keys);
  if (block < ends.checking) {
    const auto fault_of = [&](int row) { return row_fault(params, v41, row); };
    return Block::check(params.compressor_inputs(), block, fault_of, params.fault_address);
  }
  if constexpr (!kIsV41) {
    if (params.keys.compresses()) return compress_block<kType>(params, block - ends.checking);
  }
  key_block<kType>(params, v41, block - ends.checking);
}

__global__ void __launch_bounds__(kThreads) scale_weights_kernel(const __grid_constant__ ScaleWeightsParams params) {
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  wait_for_earlier_kernels();
  if (index < params.count) scale_weight(params, index);
}

BlockEnds block_ends(const PrepareParams& params) {
  const KeyPaging& batch = params.keys.batch;
  const bool compresses = params.keys.compresses();
  const int checking = Block::num_checking_blocks(batch, compresses && params.has_keys());
  if (!params.has_keys()) return {checking, checking};
  return {checking,
          checking + (compresses ? num_compressor_tasks<kIndexerPooling>(batch) : ceil_div(batch.num_rows, kWarps))};
}

template <DType kType, int kQueryLanes>
void launch(const DeviceFacts& device, const PrepareParams& params, void* stream) {
  const BlockEnds ends = block_ends(params);
  const LaunchShape shape{ends.keys + ceil_div(params.queries.num_queries, kThreads / kQueryLanes), kThreads};
  if (params.v41.rounds || params.v41.key_shift > 0) {
    return launch_dependent<prepare_kernel<kType, kQueryLanes, true>>(device, shape, stream, params, ends);
  }
  launch_dependent<prepare_kernel<kType, kQueryLanes, false>>(device, shape, stream, params, ends);
}

}  // namespace

void prepare(PrepareParams params, const Context& context) {
  params.fault_address = fault_address();
  const DeviceFacts& device = current_device_facts();
  const int lanes = query_lanes(params.queries.num_queries, Card(device, context.max_sms));
  with_float_type(params.dtype, [&]<DType kType>() {
    if (lanes == 32) return launch<kType, 32>(device, params, context.stream);
    if (lanes == 16) return launch<kType, 16>(device, params, context.stream);
    launch<kType, 4>(device, params, context.stream);
  });
}

void scale_weights(const ScaleWeightsParams& params, const Context& context) {
  const LaunchShape shape{ceil_div(params.count, kThreads), kThreads};
  launch_dependent<scale_weights_kernel>(current_device_facts(), shape, context.stream, params);
}

}  // namespace kvsieve::gpu

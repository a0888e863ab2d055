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

// The compressor of the kernels for a set of options.
template <OptionSet kSet>
constexpr PoolShape kPoolingOf = kSet == OptionSet::kAll ? kGivenPooling : kIndexerPooling;

template <OptionSet kSet>
using BlockOf = CompressorBlock<kPoolingOf<kSet>>;

constexpr int kThreads = BlockOf<OptionSet::kNone>::kThreads;
constexpr int kWarps = BlockOf<OptionSet::kNone>::kWarps;
static_assert(BlockOf<OptionSet::kAll>::kThreads == kThreads);

template <DType kType, OptionSet kSet, TaskKind kKind>
__device__ __forceinline__ void compress(const PrepareParams& params, int index, float* pooled) {
  using Block = BlockOf<kSet>;
  const int warp = warp_index();
  if (warp < Block::kPoolingWarps)
    return Block::template pool<kType, kKind>(params.compressor_inputs(), index, warp, pooled);

  const PrepareKeyParams& keys = params.keys;
  const PrepareOptions options = params.options.only<kSet>();
  const WholeWarp lanes;
  CompressorTask<kType, kPoolingOf<kSet>, kKind> task(params.compressor_inputs(), index);
  Rotator<WholeWarp> rotator(lanes, params.rotation, options.lacks_rope);
  lanes.await(task.address(), rotator.address());
  const Normaliser<WholeWarp> normaliser(lanes, keys.norm, options);
  task.locate([&](int row) { return find_request(keys.batch, row); });
  const PooledKey key = task.key();
  rotator.load(key.rope_position);
  const CachePlace place(keys, options, key.exists, key.table_line, key.index);
  std::uint8_t* const values = place.values();
  std::uint8_t* const scale = place.scale();
  compute_now(keys.norm.weight, values, scale);
  Block::hand_over();

  if (place.exists()) transform_pooled(lanes, keys, options, normaliser, rotator, pooled).write(values, scale);
}

template <DType kType, OptionSet kSet>
__device__ __forceinline__ void compress_block(const PrepareParams& params, int block) {
  __shared__ float pooled[kMaxGivenWidth];
  with_task<kPoolingOf<kSet>>(params.keys.batch, block,
                              [&]<TaskKind kKind>(int index) { compress<kType, kSet, kKind>(params, index, pooled); });
}

// A warp takes a key.
template <DType kType>
__device__ __forceinline__ void key_block(const PrepareParams& params, PrepareOptions options, int block) {
  const int row = block * kWarps + warp_index();
  if (row >= params.keys.batch.num_rows) return;
  prepare_key<kType>(WholeWarp(), params, options, row, [&](int own) { return find_request(params.keys.batch, own); });
}

// Lanes past the last query repeat it, and write the same bytes, so that every warp stays whole.
template <DType kType, int kLanes>
__device__ __forceinline__ void query_block(const PrepareParams& params, PrepareOptions options, int block) {
  const int index = block * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes);
  prepare_query<kType>(WarpLanes<kLanes>(), params, options, lesser(index, params.queries.num_queries - 1));
}

// Where each kind of block ends.
struct BlockEnds {
  int checking;
  int keys;
};

// A call with only DeepSeek-V4.1's options has no compressor.
template <DType kType, int kQueryLanes, OptionSet kSet>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ PrepareParams params, const BlockEnds ends) {
  touch_parameters(params);
  const int block = static_cast<int>(blockIdx.x);
  const PrepareOptions options = params.options.only<kSet>();
  if (block >= ends.keys) return query_block<kType, kQueryLanes>(params, options, block - ends.keys);
  if (block < ends.checking) {
    const auto fault_of = [&](int row) { return row_fault(params, options, row); };
    return BlockOf<kSet>::check(params.compressor_inputs(), block, fault_of, params.fault_address);
  }
  if constexpr (kSet != OptionSet::kV41) {
    if (params.keys.compresses()) return compress_block<kType, kSet>(params, block - ends.checking);
  }
  key_block<kType>(params, options, block - ends.checking);
}

__global__ void __launch_bounds__(kThreads) scale_weights_kernel(const __grid_constant__ ScaleWeightsParams params) {
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  wait_for_earlier_kernels();
  if (index < params.count) scale_weight(params, index);
}

template <OptionSet kSet>
BlockEnds block_ends(const PrepareParams& params) {
  const KeyPaging& batch = params.keys.batch;
  const bool compresses = params.keys.compresses();
  const int checking = BlockOf<kSet>::num_checking_blocks(batch, compresses && params.has_keys());
  if (!params.has_keys()) return {checking, checking};
  if (!compresses) return {checking, checking + ceil_div(batch.num_rows, kWarps)};
  return {checking, checking + num_compressor_tasks<kPoolingOf<kSet>>(params.compressor_inputs())};
}

template <DType kType, int kQueryLanes, OptionSet kSet>
void launch_for(const DeviceFacts& device, const PrepareParams& params, void* stream) {
  const BlockEnds ends = block_ends<kSet>(params);
  const LaunchShape shape{ends.keys + ceil_div(params.queries.num_queries, kThreads / kQueryLanes), kThreads};
  launch_dependent<prepare_kernel<kType, kQueryLanes, kSet>>(device, shape, stream, params, ends);
}

template <DType kType, int kQueryLanes>
void launch(const DeviceFacts& device, const PrepareParams& params, void* stream) {
  const OptionSet set = params.options.smallest_set();
  if (set == OptionSet::kAll) return launch_for<kType, kQueryLanes, OptionSet::kAll>(device, params, stream);
  if (set == OptionSet::kV41) return launch_for<kType, kQueryLanes, OptionSet::kV41>(device, params, stream);
  launch_for<kType, kQueryLanes, OptionSet::kNone>(device, params, stream);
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

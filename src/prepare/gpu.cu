// The indexer's preparation on sm_80 and later. One kernel serves all three calls: its first blocks look for faults,
// the next take the keys, whose path is the longest, and the others the queries.
#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "prepare/compressor.h"
#include "prepare/faults.h"
#include "prepare/keys.h"
#include "prepare/params.h"
#include "prepare/queries.h"
#include "prepare/route.h"
#include "prepare/warp_lanes.cuh"

namespace kvsieve::gpu {
namespace {

// In a compressor's block a thread pools each channel, and one more warp stores the key.
constexpr int kThreads = kVectorDim + kWarpLanes;
constexpr int kWarps = kThreads / kWarpLanes;

// Starts a row on its way from memory, while an inner task finds out which tokens it pools.
template <DType kType>
__device__ __forceinline__ void prefetch_row(const PrepareKeyParams& keys, int row) {
  const unsigned byte = WholeWarp().index * ptx::kLineBytes;
  if (row < keys.batch.num_rows && byte < kTokenValues * sizeof(Element<kType>)) {
    ptx::prefetch_to_l2(keys.row(row) + byte);
  }
}

template <DType kType, TaskKind kKind>
__device__ __forceinline__ void compress(const PrepareParams& params, int index, float (&pooled)[kVectorDim]) {
  static_assert(kWarps - 1 == kCompressionRatio);
  const PrepareKeyParams& keys = params.keys;
  const auto find = [&](int row) { return find_request(keys.batch, row); };
  const WholeWarp lanes;
  const int warp = warp_index();
  CompressorTask<kType, kKind> task(params, index);

  // Every thread meets the one barrier, which orders the writes of `pooled` before its reads.
  if (warp < kWarps - 1) {
    const unsigned channel = threadIdx.x;
    lanes.await(task.address());
    if constexpr (kKind == TaskKind::kInner) prefetch_row<kType>(keys, index * kCompressionRatio + warp);
    const ChannelBias bias(keys.compressor, channel);
    task.locate(find);
    if (task.stores()) pooled[channel] = task.pool(channel, bias);
    ptx::named_barrier<1, kThreads>();
    if constexpr (kKind != TaskKind::kInner) task.save(channel);
    return;
  }

  Rotator<WholeWarp> rotator(lanes, params.rotation);
  lanes.await(task.address(), rotator.address());
  const Normaliser<WholeWarp> normaliser(lanes, keys);
  task.locate(find);
  rotator.load(task.rope_position());
  const CachePlace place = task.place();
  std::uint8_t* const values = place.values();
  std::uint8_t* const scale = place.scale();
  compute_now(keys.norm_weight, values, scale);
  ptx::named_barrier<1, kThreads>();

  if (!place.exists()) return;
  LaneVector<WholeWarp> vector = load_floats(lanes, pooled).widened();
  normaliser.normalise(vector);
  const float factor = rotator.rotate(vector);
  write_key(lanes, keys, vector, factor, values, scale);
}

template <DType kType>
__device__ __forceinline__ void compress_block(const PrepareParams& params, int block) {
  __shared__ float pooled[kVectorDim];
  with_task(params.keys.batch, block,
            [&]<TaskKind kKind>(int index) { compress<kType, kKind>(params, index, pooled); });
}

// A warp takes a key.
template <DType kType>
__device__ __forceinline__ void key_block(const PrepareParams& params, int block) {
  const int row = block * kWarps + warp_index();
  if (row >= params.keys.batch.num_rows) return;
  prepare_key<kType>(WholeWarp(), params, row, [&](int own) { return find_request(params.keys.batch, own); });
}

// Lanes past the last query repeat it, and write the same bytes, so that every warp stays whole.
template <DType kType, int kLanes>
__device__ __forceinline__ void query_block(const PrepareParams& params, int block) {
  const int index = block * (kThreads / kLanes) + static_cast<int>(threadIdx.x / kLanes);
  prepare_query<kType>(WarpLanes<kLanes>(), params, lesser(index, params.queries.num_queries - 1));
}

// A thread takes a row, and in the later blocks a warp takes a request.
__device__ __forceinline__ void checking_block(const PrepareParams& params, int block) {
  const KeyPaging& batch = params.keys.batch;
  const int row_blocks = ceil_div(batch.num_rows, kThreads);
  wait_for_earlier_kernels();
  if (block < row_blocks) {
    const int row = block * kThreads + static_cast<int>(threadIdx.x);
    if (row < batch.num_rows) row_fault(params, row).report(params.fault_address);
    return;
  }
  const int request = (block - row_blocks) * kWarps + warp_index();
  if (request >= batch.num_requests) return;
  const StateUse use(params, request);
  __syncwarp();  // every lane has read the note
  if (WholeWarp().index == 0) use.write_note();
  use.fault(WholeWarp()).report(params.fault_address);
}

// Where each kind of block ends.
struct BlockEnds {
  int checking;
  int keys;
};

template <DType kType, int kQueryLanes>
__global__ void __launch_bounds__(kThreads)
    prepare_kernel(const __grid_constant__ PrepareParams params, const BlockEnds ends) {
  touch_parameters(params);
  const int block = static_cast<int>(blockIdx.x);
  if (block >= ends.keys) return query_block<kType, kQueryLanes>(params, block - ends.keys);
  if (block < ends.checking) return checking_block(params, block);
  if (params.keys.compresses()) return compress_block<kType>(params, block - ends.checking);
  key_block<kType>(params, block - ends.checking);
}

__global__ void __launch_bounds__(kThreads) scale_weights_kernel(const __grid_constant__ ScaleWeightsParams params) {
  const int index = static_cast<int>(blockIdx.x * kThreads + threadIdx.x);
  wait_for_earlier_kernels();
  if (index < params.count) scale_weight(params, index);
}

BlockEnds block_ends(const PrepareParams& params) {
  const KeyPaging& batch = params.keys.batch;
  const int row_blocks = ceil_div(batch.num_rows, kThreads);
  if (!params.has_keys()) return {row_blocks, row_blocks};
  if (!params.keys.compresses()) return {row_blocks, row_blocks + ceil_div(batch.num_rows, kWarps)};
  const int checking = row_blocks + ceil_div(batch.num_requests, kWarps);
  return {checking, checking + num_compressor_tasks(batch)};
}

template <DType kType, int kQueryLanes>
void launch(const DeviceFacts& device, const PrepareParams& params, void* stream) {
  const BlockEnds ends = block_ends(params);
  const LaunchShape shape{ends.keys + ceil_div(params.queries.num_queries, kThreads / kQueryLanes), kThreads};
  launch_dependent<prepare_kernel<kType, kQueryLanes>>(device, shape, stream, params, ends);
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

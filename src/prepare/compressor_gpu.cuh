// Runs a compressor on a GPU. A block takes a task: its first warps pool the key, and its last warp stores it.
#pragma once

#include "cuda/ptx/sm80.cuh"
#include "prepare/compressor.h"
#include "prepare/faults.h"
#include "prepare/warp_lanes.cuh"

namespace kvsieve::gpu {

template <PoolShape kPooling>
struct CompressorBlock {
  // A thread takes several channels where a wide key has few tokens, so that more blocks fit an SM.
  static constexpr int kChannels = kPooling.width <= kVectorDim ? 1 : greater(8 / greater(kPooling.ratio, 1), 1);
  // The channels of one round. Only a wide mean takes two rounds, and it has no bias.
  static constexpr int kRoundWidth = greater(kPooling.width, kVectorDim);
  static constexpr int kPoolingThreads = kRoundWidth / kChannels;
  static constexpr int kPoolingWarps = kPoolingThreads / kWarpLanes;
  static constexpr int kThreads = kPoolingThreads + kWarpLanes;
  static constexpr int kWarps = kPoolingWarps + 1;

  // Every thread meets this barrier once. It orders the writes of `pooled` before its reads, and the reads of whole
  // tokens in the state before any thread saves its channels.
  __device__ __forceinline__ static void hand_over() { ptx::named_barrier<1, kThreads>(); }

  // All that a pooling warp does.
  template <DType kType, TaskKind kKind>
  __device__ __forceinline__ static void pool(const CompressorInputs& inputs, int index, int warp, float* pooled) {
    using Task = CompressorTask<kType, kPooling, kKind>;
    const auto channel = [](int i) { return threadIdx.x + i * kPoolingThreads; };
    Task task(inputs, index);
    WholeWarp::await(task.address());
    if constexpr (kKind == TaskKind::kInner) prefetch_row<kType>(inputs, index * task.pooling().ratio + warp);
    typename Task::Bias biases[kChannels];
#pragma unroll
    for (int i = 0; i < kChannels; ++i) biases[i] = task.load_bias(channel(i));
    task.locate([&](int row) { return find_request(inputs.batch, row); });
    const int width = task.pooling().width;
    const auto moments_at = [&](int step) { return task.measure(WholeWarp(), step); };
    if (task.key().exists) {
#pragma unroll 1
      for (int first = 0; first < width; first += kRoundWidth) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i)
          pooled[first + channel(i)] = task.pool(first + channel(i), biases[i], moments_at);
      }
    }
    hand_over();
    if constexpr (kKind != TaskKind::kInner) {
#pragma unroll 1
      for (int first = 0; first < width; first += kRoundWidth) {
#pragma unroll
        for (int i = 0; i < kChannels; ++i) task.save(first + channel(i));
      }
    }
  }

  // The blocks that look for faults: in the first a thread takes a row, and in the others a warp takes a request.
  static int num_checking_blocks(const KeyPaging& batch, bool compresses) {
    return ceil_div(batch.num_rows, kThreads) + (compresses ? ceil_div(batch.num_requests, kWarps) : 0);
  }

  template <class RowFault>
  __device__ __forceinline__ static void check(const CompressorInputs& inputs, int block, const RowFault& fault_of,
                                               std::uint64_t* fault_address) {
    const KeyPaging& batch = inputs.batch;
    const int row_blocks = ceil_div(batch.num_rows, kThreads);
    wait_for_earlier_kernels();
    if (block < row_blocks) {
      const int row = block * kThreads + static_cast<int>(threadIdx.x);
      if (row < batch.num_rows) fault_of(row).report(fault_address);
      return;
    }
    const int request = (block - row_blocks) * kWarps + warp_index();
    if (request >= batch.num_requests) return;
    const StateUse<kPooling> use(inputs, request);
    __syncwarp();  // every lane has read the note
    if (WholeWarp().index == 0) use.write_note();
    use.fault(WholeWarp()).report(fault_address);
  }

 private:
  // Starts up to 4 KiB of a row on their way from memory, while an inner task finds out which tokens it pools.
  template <DType kType>
  __device__ __forceinline__ static void prefetch_row(const CompressorInputs& inputs, int row) {
    const unsigned byte = WholeWarp().index * ptx::kLineBytes;
    if (row < inputs.batch.num_rows &&
        byte < inputs.compressor.pooling_as<kPooling>().token_values() * sizeof(Element<kType>))
      ptx::prefetch_to_l2(inputs.row(row) + byte);
  }
};

}  // namespace kvsieve::gpu

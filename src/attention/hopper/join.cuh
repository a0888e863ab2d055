// Joins the pieces of a row, which are the blocks of a cluster. Every block gets all blocks' totals, and their sums for
// its own chunks of the result.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>

#include "attention/gpu/results.cuh"
#include "attention/hopper/tile.cuh"
#include "cuda/ptx/cluster.cuh"

namespace kvsieve::hopper {

// The warps that hold the sums, one for each segment of 64 values.
inline constexpr int kWorkers = kLatentPanels;

__device__ __forceinline__ void sync_workers() { ptx::named_barrier<1, kWorkers * Warp::kThreads>(); }

// Of each eight heads, a worker's lane has the sums of two.
__device__ __forceinline__ int own_head(int octet, int which) { return 8 * octet + Warp::lane() % 4 * 2 + which % 2; }

template <int kHeads>
struct JoinStorage {
  // A warp sends a chunk at a time: four values from each lane. The chunks are dealt out to the cluster's blocks.
  static constexpr int kChunks = kHeads * HalfToken::kLatentValues / (4 * Warp::kThreads);
  static constexpr int kInboxChunks = [] {
    int most = 0;
    for (int blocks = 1; blocks <= gpu::kMaxClusteredBlocks; ++blocks) most = greater(most, round_up(kChunks, blocks));
    return most;
  }();

  float4 inbox[kInboxChunks][Warp::kThreads];       // a chunk from each block, then the next chunk
  float2 totals[kHeads][gpu::kMaxClusteredBlocks];  // each block's largest logit, and its sum of weights
  float shares[gpu::kMaxClusteredBlocks][kHeads];   // of each block's sums in the result
  ptx::MemoryBarrier totals_landed;
  ptx::MemoryBarrier inbox_landed;

  // By one thread.
  __device__ void init(int block, Divisor blocks) {
    totals_landed.init(1);
    totals_landed.arrive_expecting(blocks * kHeads * sizeof(float2));
    inbox_landed.init(1);
    inbox_landed.arrive_expecting((blocks - 1) * blocks.quotient(kChunks - 1 - block + blocks) * sizeof(inbox[0]));
  }
};

// Methods are called by whole warps, in this order.
template <int kHeads>
class Join {
 public:
  // Chunk i of a worker has the lane's head own_head(i / 4, i / 2), and half i % 2 of its values of that head.
  static constexpr int kWorkerChunks = JoinStorage<kHeads>::kChunks / kWorkers;

  __device__ Join(JoinStorage<kHeads>& storage, const gpu::SparseLaunch& params, const gpu::WorkItem& item)
      : storage_(storage), params_(params), whole_(item) {
    whole_.num_pieces = 1;
  }

  __device__ void send_total(int head, int block, float2 total) const {
    if (block < blocks()) gpu::Cluster::send(block, &storage_.totals[head][piece()], total, storage_.totals_landed);
  }

  __device__ void send_chunk(int worker, int i, float4 four) const {
    const int chunk = i * kWorkers + worker;
    const int block = params_.pieces.remainder(chunk);
    float4& target = storage_.inbox[chunk - block + piece()][Warp::lane()];
    if (block == piece()) {
      target = four;
    } else {
      gpu::Cluster::send(block, &target, four, storage_.inbox_landed);
    }
  }

  // Half a warp takes a head, and a lane a block. Calls written() once the shares are.
  template <class Written>
  __device__ void find_shares(int head, Written written) const {
    static_assert(gpu::kMaxClusteredBlocks == 16);
    const int block = Warp::lane() % 16;
    storage_.totals_landed.wait(0);
    const float2 own = block < blocks() ? storage_.totals[head][block] : float2{-FLT_MAX, 0.0F};
    float top = own.x;
    for (int distance = 1; distance < 16; distance *= 2) top = fmaxf(top, __shfl_xor_sync(Warp::kAll, top, distance));
    const float weight = ptx::exp2(own.x - top);
    const float sum = gpu::warp_sum<16>(weight * own.y);
    const gpu::SoftmaxTotal total{sum == 0.0F ? 0.0F : ptx::reciprocal(sum), top + ptx::log2(sum),
                                  sum == 0.0F ? -INFINITY : top};
    storage_.shares[block][head] = weight * result_scale(params_, whole_, head, total);
    written();
    if (piece() == 0 && block == 0) write_lse(params_, whole_, head, total);
  }

  // By all workers, once they see the shares and the chunks that stay in this block. Calls
  // write(target, segment, half, four) for the lane's part of each of the block's chunks.
  template <class Write>
  __device__ void write(int worker, Write write) const {
    storage_.inbox_landed.wait(0);
#pragma unroll 1
    for (int first = worker * blocks(); first + piece() < JoinStorage<kHeads>::kChunks; first += kWorkers * blocks()) {
      const int i = static_cast<unsigned>(first + piece()) / kWorkers;
      const int head = own_head(i / 4, i / 2);
      const gpu::ResultRow target(params_, whole_, head);
      float4 sum = {};
#pragma unroll 4
      for (int block = 0; block < blocks(); ++block) {
        const float share = storage_.shares[block][head];
        const float4 part = storage_.inbox[first + block][Warp::lane()];
        sum = {fmaf(part.x, share, sum.x), fmaf(part.y, share, sum.y), fmaf(part.z, share, sum.z),
               fmaf(part.w, share, sum.w)};
      }
      if (target.exists()) write(target, static_cast<unsigned>(first + piece()) % kWorkers, i % 2, sum);
    }
  }

 private:
  __device__ int blocks() const { return params_.pieces; }
  __device__ int piece() const { return whole_.piece; }

  JoinStorage<kHeads>& storage_;
  const gpu::SparseLaunch& params_;
  gpu::WorkItem whole_;
};

}  // namespace kvsieve::hopper

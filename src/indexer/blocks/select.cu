// Picks up to 32 blocks for each query, with a warp for each and no barrier.
//
// All picks reach the k-th best of the lanes' maxima, which usually leaves few more than k to rank against each other.
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/blocks/maxima.h"
#include "select/score_bins.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kWarps = 4;
constexpr int kBatch = 8;  // of each lane's loads
constexpr int kBatchRanks = kBatch * Warp::kThreads;
constexpr int kMaxWaiting = 2 * Warp::kThreads;  // more candidates are cut down before the next batch

static_assert(kMaxWarpPicks <= Warp::kThreads);

// In ascending order of their blocks.
struct alignas(16) Candidates {
  float ranks[kMaxWaiting + kBatchRanks + 4];
  int blocks[kMaxWaiting + kBatchRanks + 4];
};

// Every method is called by the whole warp.
class WarpSelect {
 public:
  __device__ WarpSelect(Candidates& candidates, const float* ranks, int length, int k)
      : candidates_(candidates), ranks_(ranks), length_(length), k_(k) {}

  // Returns the lane's pick, or -1.
  __device__ int pick() {
    if (length_ > Warp::kThreads) raise_least();
#pragma unroll 1
    for (int first = 0; first < length_; first += kBatchRanks) {
      float own[kBatch];
      load(first, own);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) append(own[i] >= least_, own[i], first + i * Warp::kThreads + Warp::lane());
      if (size_ > (first + kBatchRanks < length_ ? kMaxWaiting : k_)) cut_down();
    }
    __syncwarp();  // the picks are written
    return Warp::lane() < size_ ? candidates_.blocks[Warp::lane()] : -1;
  }

 private:
  __device__ void load(int first, float (&own)[kBatch]) const {
    const float* source = ranks_ + first + Warp::lane();
#pragma unroll
    for (int i = 0; i < kBatch; ++i)
      own[i] = i * Warp::kThreads < length_ - first - Warp::lane() ? __ldca(source + i * Warp::kThreads) : -INFINITY;
  }

  __device__ void raise_least() {
    float best = -INFINITY;
#pragma unroll 1
    for (int first = 0; first < length_; first += kBatchRanks) {
      float own[kBatch];
      load(first, own);
#pragma unroll
      for (const float rank : own) best = fmaxf(best, rank);
    }
    candidates_.ranks[Warp::lane()] = best;
    __syncwarp();  // the maxima are written
    int place = 0;
#pragma unroll
    for (int i = 0; i < Warp::kThreads; i += 4) {
      const float4 four = rivals(i);
      for (const float rival : {four.x, four.y, four.z, four.w}) place += rival > best ? 1 : 0;
    }
    least_ = fmaxf(least_, score_of_order(__reduce_min_sync(Warp::kAll, score_order(place < k_ ? best : INFINITY))));
    __syncwarp();  // they are read
  }

  __device__ float4 rivals(int first) const { return *reinterpret_cast<const float4*>(candidates_.ranks + first); }

  __device__ void append(bool passes, float rank, int block) {
    const unsigned lanes = __ballot_sync(Warp::kAll, passes);
    const int index = size_ + __popc(lanes & ((1U << Warp::lane()) - 1));
    if (passes) candidates_.ranks[index] = rank;
    if (passes) candidates_.blocks[index] = block;
    size_ += __popc(lanes);
  }

  // Keeps the k best of more. Equal ranks go to the lower block.
  __device__ void cut_down() {
    const int count = size_;
    if (Warp::lane() < 4) candidates_.ranks[count + Warp::lane()] = -INFINITY;
    __syncwarp();       // the candidates are written
    unsigned kept = 0;  // a bit for each of the lane's
#pragma unroll 1
    for (int first = 0; first < count; first += Warp::kThreads) {
      const int index = lesser(first + Warp::lane(), count);
      const float own = candidates_.ranks[index];
      int place = 0;
#pragma unroll 2
      for (int i = 0; i < count; i += 4) {
        const float4 four = rivals(i);
        int rival_index = i;
        for (const float rival : {four.x, four.y, four.z, four.w})
          place += (rival > own) | ((rival == own) & (rival_index++ < index)) ? 1 : 0;
      }
      kept |= (place < k_ ? 1U : 0U) << first / Warp::kThreads;
    }

    size_ = 0;
    float worst = INFINITY;
#pragma unroll 1
    for (int first = 0; first < count; first += Warp::kThreads, kept >>= 1) {
      const int index = lesser(first + Warp::lane(), count - 1);
      const float rank = candidates_.ranks[index];
      const int block = candidates_.blocks[index];
      __syncwarp();  // these are read
      append((kept & 1U) != 0, rank, block);
      if ((kept & 1U) != 0) worst = fminf(worst, rank);
    }
    // A later block must beat the worst of them. Past +inf that is NaN, which nothing reaches.
    least_ = score_of_order(__reduce_min_sync(Warp::kAll, score_order(worst)) + 1);
    __syncwarp();  // the rest of the list may be written
  }

  Candidates& candidates_;
  const float* ranks_;
  int length_;
  int k_;
  int size_ = 0;
  float least_ = -FLT_MAX;  // that a pick may have
};

struct SelectParams {
  RankSlab slab;
  int num_lists;
  int k;
  BlockOutput out;
};

__global__ void __launch_bounds__(kWarps* Warp::kThreads, 16)
    select_blocks_kernel(const __grid_constant__ SelectParams params) {
  __shared__ Candidates candidates[kWarps];
  const RankSlab& slab = params.slab;
  const int list = static_cast<int>(blockIdx.x * blockDim.x / Warp::kThreads) + Warp::uniform_index();
  const float* ranks = slab.ranks_of(list);
  std::int32_t* out = params.out.of(slab.rows.begin + list / slab.row_lists, list % slab.row_lists);
  wait_for_earlier_kernels(params);
  if (list >= params.num_lists) return;

  // A lone warp asks for its first ranks along with their number.
  const bool is_alone = blockDim.x == Warp::kThreads;
  constexpr int kLineRanks = ptx::kLineBytes / sizeof(float);
  if (is_alone && kLineRanks * Warp::lane() < slab.width) ptx::prefetch_to_l1(ranks + kLineRanks * Warp::lane());
  const int length = Warp::uniform(slab.lengths[list]);
#pragma unroll 1
  for (int i = kLineRanks * (Warp::lane() + (is_alone ? Warp::kThreads : 0)); i < length;
       i += kLineRanks * Warp::kThreads)
    ptx::prefetch_to_l1(ranks + i);
  Warp::rejoin();
  const int pick = WarpSelect(candidates[Warp::index()], ranks, length, params.k).pick();
  if (Warp::lane() < params.k) out[Warp::lane()] = pick;
}

}  // namespace

void select_few_blocks(const RankSlab& slab, int k, const BlockOutput& out, const Context& context) {
  const DeviceFacts& device = current_device_facts();
  const int warps = slab.num_lists() <= 8 * device.num_sms ? 1 : kWarps;
  launch_dependent<select_blocks_kernel>(device, {ceil_div(slab.num_lists(), warps), warps * Warp::kThreads},
                                         context.stream, SelectParams{slab, slab.num_lists(), k, out});
}

}  // namespace kvsieve::gpu

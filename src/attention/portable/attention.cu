// Attention with mma.sync, for compute capability 8.0 and later.
//
// Each warp of a squad multiplies its quarter of the queries and keys. All four then add up the logits and run the same
// softmax, and each sums its quarter of the values.
#include <cstdint>

#include "attention/gpu/results.cuh"
#include "attention/gpu/run.cuh"
#include "attention/portable/key_loader.cuh"
#include "attention/portable/quarter.cuh"
#include "attention/portable/storage.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::portable {
namespace {

// One item, by the whole block.
template <class Half, class Format, class Launch>
class ItemAttention {
  using Shared = Storage<Format, Launch>;

 public:
  using Cursor = ptx::RingCursor<Shared::kStages>;

  __device__ ItemAttention(Shared& storage, const Launch& params, const gpu::WorkItem& item, int warp)
      : storage_(storage),
        params_(params),
        item_(item),
        warp_(warp),
        quarter_(warp % kSquadWarps, gpu::kIsDense<Launch> || params.queries.rope.data != nullptr) {}

  __device__ void run(Cursor& cursor) {
    int position = Warp::from_lane(item_.first_key, 0);
    const int end_key = Warp::from_lane(item_.end_key, 0);
    const bool loads = squad() == Shared::kSquads - 1;  // with few queries it has nothing else to do
    KeyLoader<Format, Launch> loader(params_, item_, warp_ % kSquadWarps);
    start_loading_queries();
    Cursor refill = cursor;
    int refill_position = position;
    const auto load = [&] {
      if (loads && refill_position < end_key)
        loader.start_next(storage_.keys[refill.stage], storage_.stages[refill.stage], refill_position);
      if (gpu::kWidens<Format>) ptx::commit_copies();
      refill.advance();
      refill_position += kStageKeys;
    };
    // Tokens are widened a stage ahead.
    const auto widen = [&](Cursor at, int first_key) {
      if constexpr (gpu::kWidens<Format>) {
        ptx::wait_copies<Shared::kStages - 2>();
        if (loads && first_key < end_key) loader.widen(storage_.keys[at.stage], storage_.stages[at.stage], first_key);
      }
    };
#pragma unroll 1
    for (int i = 0; i < Shared::kStages; ++i) load();
    take_queries();
    widen(cursor, position);

    const bool has_queries = squad() * kSquadQueries < Warp::from_lane(item_.num_queries, 0);
    const int common_end = gpu::kIsDense<Launch> ? Warp::from_lane(item_.common_end, 0) : end_key;
    typename Quarter<Half, Format>::Earlier earlier;
    typename gpu::OnlineSoftmax<Half>::Earlier earlier_weights;
    int turn = 0;
#pragma unroll 1
    for (; position < end_key; ++turn, position += kStageKeys, cursor.advance()) {
      const gpu::Progress progress(turn * kStageKeys);
      quarter_.advance(earlier, progress);
      softmax_.advance(earlier_weights, progress);
      Tile<Format>& keys = storage_.keys[cursor.stage];
      storage_.stages[cursor.stage].landed.wait(cursor.parity);
      const unsigned seen = Warp::from_lane(storage_.stages[cursor.stage].seen_keys(), 0);
      const bool works = has_queries && seen != 0;
      const bool is_ragged = common_end < lesser(position + kStageKeys, end_key);
      Square logits = {};
      if (works) multiply(logits, keys, turn % 2);
      sync_logits(logits, keys, is_ragged);  // the stage before is read, too
      if (turn > 0) load();
      Cursor next = cursor;
      next.advance();
      widen(next, position + kStageKeys);
      if (!works) continue;

      add_other_quarters(logits, turn % 2);
      if (is_ragged || seen != (1U << kStageKeys) - 1) mask(logits, seen, position);
      if (gpu::kIsDense<Launch> && is_ragged) quarter_.make_scales_finite();
      const float2 factors = softmax_.weigh(logits, params_.scale_log2, earlier_weights, progress);
      quarter_.add(logits, factors, keys, earlier, progress);
    }
    if (gpu::Progress(turn * kStageKeys - 1).is_long()) {
      quarter_.take_back(earlier);
      softmax_.take_back(earlier_weights);
    }
    if (has_queries) write();
  }

 private:
  __device__ int squad() const { return static_cast<unsigned>(warp_) / kSquadWarps; }
  __device__ int own_row() const { return squad() * kSquadQueries + Warp::lane() / 4; }

  // Eight lanes take a query. Those past the item's last are zeros.
  __device__ void start_loading_queries() const {
    const int index = static_cast<int>(threadIdx.x / 8);
    const int first = Warp::lane() % 8 * 8;
    const std::uint16_t* latent = query_vector(params_, params_.queries.latent, item_, index);
    const std::uint16_t* rope = query_vector(params_, params_.queries.rope, item_, index);
    std::uint8_t* target = storage_.queries[squad()].rows[index % kSquadQueries] + 2 * first;
#pragma unroll
    for (int i = 0; i < Format::kLatentValues; i += 64)
      ptx::copy_async_or_zero(target + 2 * i, latent + first + i, latent != nullptr);
    ptx::copy_async_or_zero(target + 2 * Format::kLatentValues, rope + first, rope != nullptr);
    ptx::commit_copies();
  }

  __device__ void take_queries() {
    ptx::wait_copies<0>();
    __syncthreads();  // the queries have landed
    quarter_.take_queries(storage_.queries[squad()]);
    __syncthreads();  // they are read, and the logits take their place
  }

  __device__ void multiply(Square& logits, const Tile<Format>& keys, int turn) {
    quarter_.multiply(logits, keys);
#pragma unroll
    for (int i = 0; i < 8; i += 4)
      storage_.logits[turn][warp_][i / 4][Warp::lane()] = {logits[i], logits[i + 1], logits[i + 2], logits[i + 3]};
  }

  // A key that only some queries see gets a weight of 0 from the others, which must not meet NaN or infinity.
  __device__ static void sync_logits(const Square& logits, Tile<Format>& keys, bool is_ragged) {
    if (is_ragged) {
      if (__syncthreads_and(gpu::are_finite(logits)) != 0) return;
      keys.template make_finite<Half, Shared::kThreads>(threadIdx.x);
    }
    __syncthreads();
  }

  // In pairs, so that all four warps get the same bits.
  __device__ void add_other_quarters(Square& logits, int turn) const {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const auto part = [&](int distance) { return storage_.logits[turn][warp_ ^ distance][i / 4][Warp::lane()]; };
      const float4 near = part(1);
      const float4 far[] = {part(2), part(3)};
      logits[i] = (logits[i] + near.x) + (far[0].x + far[1].x);
      logits[i + 1] = (logits[i + 1] + near.y) + (far[0].y + far[1].y);
      logits[i + 2] = (logits[i + 2] + near.z) + (far[0].z + far[1].z);
      logits[i + 3] = (logits[i + 3] + near.w) + (far[0].w + far[1].w);
    }
  }

  __device__ void mask(Square& logits, unsigned seen, int position) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int end = gpu::visible_end(params_, item_, own_row() + 8 * row);
      gpu::mask_logits(logits, row, seen & gpu::low_bits<unsigned>(end - position));
    }
  }

  __device__ void write() {
    const gpu::SoftmaxTotal totals[] = {softmax_.total(0), softmax_.total(1)};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = own_row() + 8 * row;
      const gpu::ResultRow target(params_, item_, index);
      if (!target.exists()) continue;
      if (warp_ % kSquadWarps == 0 && Warp::lane() % 4 == 0) write_lse(params_, item_, index, totals[row]);
      const float scale = result_scale(params_, item_, index, totals[row]);
      item_.num_pieces > 1 ? quarter_.template write<true>(row, target, scale)
                           : quarter_.template write<false>(row, target, scale);
    }
    __syncwarp();
  }

  Shared& storage_;
  const Launch& params_;
  const gpu::WorkItem& item_;
  int warp_;
  Quarter<Half, Format> quarter_;
  gpu::OnlineSoftmax<Half> softmax_;
};

template <class Half, class Format, class Launch>
__global__ void __launch_bounds__((Storage<Format, Launch>::kThreads), 1)
    attention_kernel(const __grid_constant__ Launch params) {
  using Shared = Storage<Format, Launch>;
  static_assert(sizeof(Shared) <= 99 * 1024);
  auto& storage = gpu::dynamic_shared<Shared>();
  const int warp = Warp::uniform_index();
  if (threadIdx.x < Shared::kStages) storage.stages[threadIdx.x].init();
  __syncwarp();
  gpu::wait_for_earlier_kernels(params);
  storage.schedule.first(params, storage.keys, storage.items[0]);

  typename ItemAttention<Half, Format, Launch>::Cursor cursor;
#pragma unroll 1
  for (int turn = 0;; turn ^= 1) {
    __syncthreads();  // the item is written, and the last one's keys are read
    if (Warp::from_lane(storage.items[turn].num_queries, 0) == 0) return;
    ItemAttention<Half, Format, Launch>(storage, params, storage.items[turn], warp).run(cursor);
    if (warp == 0) storage.schedule.next(params, storage.items[turn ^ 1]);
    __syncwarp();
  }
}

}  // namespace
}  // namespace kvsieve::portable

namespace kvsieve::gpu {

template <class Launch>
void launch_portable(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream) {
  with_half_and_format(params, [&]<class Half, class Format>(Half, Format) {
    launch_attention<AttentionKernel::kPortable, portable::attention_kernel<Half, Format, Launch>,
                     portable::Storage<Format, Launch>>(device, step, stream, params);
  });
}

template void launch_portable(const DeviceFacts&, const AttentionLaunch&, const AttentionStep&, void*);
template void launch_portable(const DeviceFacts&, const SparseLaunch&, const AttentionStep&, void*);

}  // namespace kvsieve::gpu

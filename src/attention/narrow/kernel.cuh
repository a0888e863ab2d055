// Attention with mma.sync, on 16 queries and 16 keys at a time. It is all of the portable back end, and Hopper's for
// few heads, which would leave most of a wgmma's 64 rows empty.
//
// Each warp of a group multiplies its quarter of the queries and keys. All four then add up the logits and run the same
// softmax, and each sums its quarter of the values.
#pragma once

#include <cmath>
#include <cstdint>

#include "attention/gpu/results.cuh"
#include "attention/gpu/run.cuh"
#include "attention/narrow/key_loader.cuh"
#include "attention/narrow/quarter.cuh"
#include "attention/narrow/storage.cuh"

namespace kvsieve::narrow {

struct RingCursor {
  int stage = 0;
  int parity = 0;

  template <int kStages>
  __device__ void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

// One item, by the whole block.
template <class Shape, class Half, TokenFormat kFormat, class Launch>
class ItemAttention {
  using Shared = Storage<Shape, kFormat, Launch>;
  using Loader = KeyLoader<Shared, kFormat, Launch>;
  using Total = gpu::OnlineSoftmax::Total;

 public:
  __device__ ItemAttention(Shared& storage, const Launch& params, const gpu::WorkItem& item, int warp)
      : storage_(storage),
        params_(params),
        item_(item),
        warp_(warp),
        quarter_(warp % kGroupWarps, gpu::kIsDense<Launch> || params.queries.rope.data != nullptr) {}

  __device__ void attend(RingCursor& cursor) {
    int position = Warp::from_lane(item_.first_key, 0) + crew() * kTileKeys;
    const int end_key = Warp::from_lane(item_.end_key, 0);
    const bool loads = group() == Shape::kGroups - 1;  // with few queries it has nothing else to do
    Loader loader(params_, item_, position, warp_ % kGroupWarps);
    start_loading_queries();
    RingCursor refill = cursor;
    int refill_position = position;
    const auto load = [&] {
      if (loads && refill_position < end_key) loader.start_next(keys(refill), stage(refill));
      refill.advance<kStages>();
      refill_position += kTileStep;
    };
#pragma unroll 1
    for (int i = 0; i < kStages; ++i) load();
    take_queries();

    const bool has_queries = Shape::kGroups == 1 || first_row() < Warp::from_lane(item_.num_queries, 0);
    const int common_end = gpu::kIsDense<Launch> ? Warp::from_lane(item_.common_end, 0) : end_key;
#pragma unroll 1
    for (int tile = 0; position < end_key; ++tile, position += kTileStep, cursor.advance<kStages>()) {
      stage(cursor).landed.wait(cursor.parity);
      const unsigned seen = Warp::from_lane(Loader::seen(stage(cursor)), 0);
      const bool works = has_queries && seen != 0;
      const bool is_ragged = common_end < lesser(position + kTileKeys, end_key);
      Square logits = {};
      if (works) multiply(logits, keys(cursor), tile % 2);
      sync_logits(logits, keys(cursor), is_ragged);  // the tile before is read, too
      if (tile > 0) load();
      if (!works) continue;

      add_other_quarters(logits, tile % 2);
      if (is_ragged || seen != kAllKeys) mask(logits, seen, position);
      const float2 factors = softmax_.weigh(logits, params_.scale_log2);
      quarter_.add(logits, factors, keys(cursor));
    }
  }

  // The crews' results meet in shared memory, which also lets the block write whole lines.
  __device__ void write() {
    Total totals[] = {softmax_.total(0), softmax_.total(1)};
    const int own = Warp::lane() % 2;
    const bool keeps_totals = warp_ % kGroupWarps == 0 && Warp::lane() % 4 < 2;
    if (Shape::kCrews > 1 && keeps_totals)
      storage_.totals[crew()][own_row() + 8 * own] = own == 0 ? totals[0] : totals[1];
    __syncthreads();  // those are written, and all keys read
    if constexpr (Shape::kCrews > 1) {
      for (int row = 0; row < 2; ++row) totals[row] = join(totals[row], own_row() + 8 * row);
    }
    if (crew() == 0 && keeps_totals) write_lse(params_, item_, own_row() + 8 * own, own == 0 ? totals[0] : totals[1]);
    auto& results = storage_.memory.results[crew()];
    quarter_.store(
        results[own_row()], results[own_row() + 8],
        {result_scale(params_, item_, own_row(), totals[0]), result_scale(params_, item_, own_row() + 8, totals[1])});
    __syncthreads();  // the results are written

    constexpr int kEights = kLatentDim / 8;
    const int num_eights = item_.num_queries * kEights;
#pragma unroll 3
    for (int first = 0; first < Shared::kTileQueries * kEights; first += Shared::kThreads) {
      const int i = first + static_cast<int>(threadIdx.x);
      if (i < num_eights) write_eight(static_cast<unsigned>(i) / kEights, threadIdx.x % kEights);
    }
  }

 private:
  static constexpr int kStages = Shared::kStages;
  static constexpr int kTileStep = Shape::kCrews * kTileKeys;
  static constexpr int kCrewThreads = Shared::kCrewWarps * Warp::kThreads;
  static constexpr unsigned kAllKeys = (1U << kTileKeys) - 1;

  __device__ int crew() const { return Shape::kCrews == 1 ? 0 : static_cast<unsigned>(warp_) / Shared::kCrewWarps; }
  __device__ int group() const { return static_cast<unsigned>(warp_) / kGroupWarps % Shape::kGroups; }
  __device__ int first_row() const { return group() * kGroupQueries; }
  __device__ int own_row() const { return first_row() + Warp::lane() / 4; }

  __device__ Tile<kFormat>& keys(RingCursor cursor) const { return storage_.memory.keys[crew()][cursor.stage]; }
  __device__ typename Shared::Stage& stage(RingCursor cursor) const { return storage_.stages[crew()][cursor.stage]; }

  // Eight lanes take a query, and each crew some of its values.
  __device__ void start_loading_queries() const {
    constexpr int kPanels = (kLatentDim + kRopeDim) / 64 / Shape::kCrews;
    const int index = static_cast<int>(threadIdx.x % kCrewThreads / 8);
    const int first_value = crew() * kPanels * 64 + Warp::lane() % 8 * 8;
    const std::uint16_t* latent = query_vector(params_, params_.queries.latent, item_, index);
    const std::uint16_t* rope = query_vector(params_, params_.queries.rope, item_, index);
    std::uint8_t* row = storage_.memory.queries[group()].rows[index % kGroupQueries];
#pragma unroll
    for (int i = 0; i < kPanels; ++i) {
      const int value = first_value + 64 * i;
      const bool is_rope = i == kPanels - 1 && crew() == Shape::kCrews - 1;
      ptx::copy_async_or_zero(row + 2 * value, is_rope ? rope + value - kLatentDim : latent + value,
                              (is_rope ? rope : latent) != nullptr);
    }
    ptx::commit_copies();
  }

  __device__ void take_queries() {
    ptx::wait_copies<0>();
    __syncthreads();  // the queries have landed
    quarter_.take_queries(storage_.memory.queries[group()]);
    __syncthreads();  // they are read, and the logits take their place
  }

  __device__ void multiply(Square& logits, const Tile<kFormat>& tile, int turn) {
    quarter_.multiply(logits, tile);
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      storage_.memory.logits[turn][warp_][i / 4][Warp::lane()] = {logits[i], logits[i + 1], logits[i + 2],
                                                                  logits[i + 3]};
    }
  }

  // A key that only some queries see gets a weight of 0 from the others, which must not meet NaN or infinity.
  __device__ void sync_logits(const Square& logits, Tile<kFormat>& tile, bool is_ragged) const {
    const int barrier = 1 + crew();
    if (is_ragged) {
      if (!ptx::named_barrier_or<kCrewThreads>(barrier, !gpu::are_finite(logits))) return;
      gpu::make_finite<Half, kCrewThreads>(&tile, sizeof(tile), threadIdx.x % kCrewThreads);
      if constexpr (Shape::kInBulk) ptx::fence_async_proxy();  // the copy engine writes here next
    }
    ptx::named_barrier_at<kCrewThreads>(barrier);
  }

  // In pairs, so that all four warps get the same bits.
  __device__ void add_other_quarters(Square& logits, int turn) const {
#pragma unroll
    for (int i = 0; i < 8; i += 4) {
      const auto part = [&](int distance) {
        return storage_.memory.logits[turn][warp_ ^ distance][i / 4][Warp::lane()];
      };
      const float4 near = part(1);
      const float4 far[] = {part(2), part(3)};
      logits[i] = (logits[i] + near.x) + (far[0].x + far[1].x);
      logits[i + 1] = (logits[i + 1] + near.y) + (far[0].y + far[1].y);
      logits[i + 2] = (logits[i + 2] + near.z) + (far[0].z + far[1].z);
      logits[i + 3] = (logits[i + 3] + near.w) + (far[0].w + far[1].w);
    }
  }

  __device__ void mask(Square& logits, unsigned seen, int position) const {
    const auto of_row = [&](int row) {
      return seen & gpu::low_bits<unsigned>(gpu::visible_end(params_, item_, row) - position);
    };
    gpu::mask_logits(logits, of_row(own_row()), of_row(own_row() + 8));
  }

  // A row's total over all crews, with the scale for this one's sums.
  __device__ Total join(Total own, int row) const {
    float top = -INFINITY;
    float top_lse = -FLT_MAX;
#pragma unroll
    for (const auto& totals : storage_.totals) {
      top = fmaxf(top, totals[row].top);
      top_lse = fmaxf(top_lse, totals[row].lse);
    }
    float sum = 0.0F;
#pragma unroll
    for (const auto& totals : storage_.totals) sum += ptx::exp2(totals[row].lse - top_lse);
    const float share = sum == 0.0F ? 0.0F : ptx::exp2(own.lse - top_lse) * ptx::reciprocal(sum);
    return {own.scale * share, top_lse + ptx::log2(sum), top};
  }

  __device__ void write_eight(int index, int eight) const {
    const auto four_from = [&](int value) {
      float4 sum = *reinterpret_cast<const float4*>(&storage_.memory.results[0][index][value]);
#pragma unroll
      for (int crew = 1; crew < Shape::kCrews; ++crew) {
        const float4 more = *reinterpret_cast<const float4*>(&storage_.memory.results[crew][index][value]);
        sum = {sum.x + more.x, sum.y + more.y, sum.z + more.z, sum.w + more.w};
      }
      return sum;
    };
    const bool is_partial = item_.num_pieces > 1;
    const int first = 8 * eight - (is_partial ? eight % 2 * 4 : 0);
    const float4 a = four_from(first);
    const float4 b = four_from(first + (is_partial ? 8 : 4));
    if (is_partial) {
      float4* target = reinterpret_cast<float4*>(partial_values(params_.scratch, item_, index)) + 2 * eight;
      target[0] = {a.x, a.y, b.x, b.y};
      target[1] = {a.z, a.w, b.z, b.w};
    } else {
      reinterpret_cast<uint4*>(gpu::query_vector(params_, params_.out, item_.first_query + index))[eight] = {
          gpu::pack_pair<Half>(a.x, a.y), gpu::pack_pair<Half>(a.z, a.w), gpu::pack_pair<Half>(b.x, b.y),
          gpu::pack_pair<Half>(b.z, b.w)};
    }
  }

  Shared& storage_;
  const Launch& params_;
  const gpu::WorkItem& item_;
  int warp_;
  Quarter<Half, kFormat> quarter_;
  gpu::OnlineSoftmax softmax_;
};

template <class Shape, class Half, TokenFormat kFormat, class Launch>
__global__ void __launch_bounds__((Storage<Shape, kFormat, Launch>::kThreads), Shape::kBlocksPerSm)
    narrow_kernel(const __grid_constant__ Launch params) {
  using Shared = Storage<Shape, kFormat, Launch>;
  static_assert((sizeof(Shared) + 1024) * Shape::kBlocksPerSm <= Shape::kSmBytes);
  auto& storage = gpu::dynamic_shared<Shared>();
  const int warp = Warp::uniform_index();
  ptx::let_next_kernel_launch();
  if (warp % Shared::kCrewWarps == Shared::kCrewWarps - 1 && Warp::lane() < Shared::kStages) {
    KeyLoader<Shared, kFormat, Launch>::init(storage.stages[warp / Shared::kCrewWarps][Warp::lane()]);
    if constexpr (Shape::kInBulk) ptx::fence_barrier_init();
  }
  __syncwarp();
  gpu::touch_parameters(params);
  ptx::wait_for_earlier_kernels();
  storage.schedule.first(params, storage.memory, storage.items[0]);

  RingCursor cursor;
#pragma unroll 1
  for (int turn = 0;; turn ^= 1) {
    if constexpr (Shape::kInBulk) ptx::fence_async_proxy();  // the copy engine writes next where the block has been
    __syncthreads();                                         // the item is written, and the last one's results are read
    if (Warp::from_lane(storage.items[turn].num_queries, 0) == 0) return;
    ItemAttention<Shape, Half, kFormat, Launch> attention(storage, params, storage.items[turn], warp);
    attention.attend(cursor);
    attention.write();
    if (warp == 0) storage.schedule.next(params, storage.items[turn ^ 1]);
    __syncwarp();
  }
}

template <class Shape>
void run(const AttentionParams& params, const Context& context) {
  gpu::with_types(params, [&]<class Types>(Types) {
    using Launch = gpu::AttentionLaunch;
    gpu::run_dense<narrow_kernel<Shape, typename Types::Half, Types::kFormat, Launch>,
                   Storage<Shape, Types::kFormat, Launch>>(params, context);
  });
}

template <class Shape>
void run(const SparseParams& params, const Context& context) {
  gpu::with_types(params, [&]<class Types>(Types) {
    using Launch = gpu::SparseLaunch;
    gpu::run_sparse<narrow_kernel<Shape, typename Types::Half, Types::kFormat, Launch>,
                    Storage<Shape, Types::kFormat, Launch>>(params, context);
  });
}

}  // namespace kvsieve::narrow

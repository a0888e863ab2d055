// Grouped-query attention with mma.sync, for compute capability 8.0 and later. A block's four warps attend to an item's
// tiles in turn, and then each joins a quarter of their results.
#include <cfloat>
#include <cstdint>

#include "attention/gpu/kernels.h"
#include "attention/gqa/route.h"
#include "attention/gqa/warp_attention.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::portable {
namespace {

using gpu::Warp;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * Warp::kThreads;

struct GqaLaunch : GqaParams {
  gpu::AttentionScratch scratch;
  int num_items = 0;
  Divisor pieces;
  Divisor key_head_tiles;  // of the queries that read one key head
  Divisor row_tiles;
};

template <class Attention>
union WarpStorage {
  typename Attention::Tiles tiles;
  struct {
    float4 sums[2 * Attention::kSteps][Warp::kThreads];  // normalised, as the lanes hold them
    float lses[gpu::kGqaTile.queries];
  } result;
};

template <class Half, bool kIsFp8, class Attention>
__device__ void join(const WarpStorage<Attention> (&storage)[kWarps], const GqaLaunch& params,
                     const gpu::WorkItem& item, int key_head, int warp) {
  constexpr int kOwnSteps = Attention::kSteps / kWarps;
  float shares[2][kWarps];
  gpu::SoftmaxTotal totals[2];
#pragma unroll
  for (int row = 0; row < 2; ++row) {
    const int index = Warp::lane() / 4 + 8 * row;
    float top = -FLT_MAX;
    float sum = 0.0F;
    for (const auto& part : storage) top = fmaxf(top, part.result.lses[index]);
#pragma unroll
    for (int i = 0; i < kWarps; ++i) sum += shares[row][i] = ptx::exp2(storage[i].result.lses[index] - top);
    totals[row] = {sum == 0.0F ? 0.0F : params.values.scale(key_head) * ptx::reciprocal(sum), top + ptx::log2(sum),
                   top};
    if (warp == 0 && Warp::lane() % 4 == 0) write_lse(params, item, index, totals[row]);
  }
  __syncwarp();

  const gpu::ResultRow targets[] = {{params, item, Warp::lane() / 4}, {params, item, Warp::lane() / 4 + 8}};
#pragma unroll
  for (int own = 0; own < kOwnSteps; ++own) {
    const int step = warp * kOwnSteps + own;
    Square square = {};
#pragma unroll
    for (int i = 0; i < 2 * kWarps; ++i) {
      const float4 four = storage[i / 2].result.sums[2 * step + i % 2][Warp::lane()];
#pragma unroll
      for (int j = 0; j < 4; ++j)
        square[i % 2 * 4 + j] = fmaf((&four.x)[j], shares[j / 2][i / 2], square[i % 2 * 4 + j]);
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!targets[row].exists()) continue;
      item.num_pieces > 1 ? write_row<Half, true, kIsFp8>(targets[row], 16 * step, square, row, totals[row].scale)
                          : write_row<Half, false, kIsFp8>(targets[row], 16 * step, square, row, totals[row].scale);
    }
  }
}

template <class Half, int kDim, bool kIsFp8>
__global__ void __launch_bounds__(kThreads, gpu::gqa_blocks_per_sm(kDim))
    gqa_kernel(const __grid_constant__ GqaLaunch params) {
  using Attention = WarpAttention<Half, kDim, kIsFp8>;
  constexpr gpu::ItemTile kTile = gpu::kGqaTile;
  static_assert(kTile.keys == kWarps * Attention::kKeys && kTile.queries == 16);
  auto& storage = gpu::dynamic_shared<WarpStorage<Attention>[kWarps]>();
  const int warp = Warp::uniform_index();
  gpu::wait_for_earlier_kernels(params);

#pragma unroll 1
  for (int index = static_cast<int>(blockIdx.x); index < params.num_items; index += static_cast<int>(gridDim.x)) {
    // Neighbouring items read the same tokens' other heads.
    const int row_piece = params.row_tiles.quotient(index);
    const int row = params.pieces.quotient(row_piece);
    const int piece = params.pieces.remainder(row_piece);
    const int key_head = params.key_head_tiles.quotient(params.row_tiles.remainder(index));
    const int first_head = params.key_head_tiles.remainder(index) * kTile.queries;
    const int first_query = row * params.num_heads + key_head * params.heads_per_key + first_head;
    const RowPicks picks = params.picks_of(row, key_head);
    const int length = Warp::from_lane(picks.num_positions, 0);
    const int piece_keys = params.pieces.quotient(ceil_div(length, int{kTile.keys}) + params.pieces - 1) * kTile.keys;
    const gpu::WorkItem item{.first_query = first_query,
                             .num_queries = lesser(params.heads_per_key - first_head, int{kTile.queries}),
                             .first_key = piece * piece_keys,
                             .end_key = lesser((piece + 1) * piece_keys, length),
                             .piece = piece,
                             .num_pieces = params.pieces,
                             .first_partial = first_query * params.pieces + piece};

    Attention attention(storage[warp].tiles, params, key_head);
    attention.run(params, item, picks, item.first_key + warp * Attention::kKeys, kTile.keys);
    const gpu::SoftmaxTotal totals[] = {attention.total(0), attention.total(1)};
#pragma unroll
    for (int i = 0; i < 2 * Attention::kSteps; ++i) {
      const float* const sums = attention.sums + 4 * i;
      storage[warp].result.sums[i][Warp::lane()] = {sums[0] * totals[0].scale, sums[1] * totals[0].scale,
                                                    sums[2] * totals[1].scale, sums[3] * totals[1].scale};
    }
    if (Warp::lane() % 4 < 2)
      storage[warp].result.lses[Warp::lane() / 4 + Warp::lane() % 4 * 8] =
          Warp::lane() % 4 == 0 ? totals[0].lse : totals[1].lse;
    __syncthreads();  // the warps' results are written
    join<Half, kIsFp8>(storage, params, item, key_head, warp);
    __syncthreads();  // and read
  }
}

template <class Half, int kDim, bool kIsFp8>
void launch(const gpu::DeviceFacts& device, const GqaLaunch& params, int blocks, void* stream) {
  constexpr std::size_t kBytes = kWarps * sizeof(WarpStorage<WarpAttention<Half, kDim, kIsFp8>>);
  gpu::launch_dependent<gqa_kernel<Half, kDim, kIsFp8>, kBytes>(device, {blocks, kThreads, kBytes}, stream, params);
}

}  // namespace
}  // namespace kvsieve::portable

namespace kvsieve::gpu {

void attend(const GqaParams& params, const Context& context) {
  using portable::launch;
  const DeviceFacts& device = current_device_facts();
  AttentionShape shape;
  shape.num_rows = params.num_rows;
  shape.num_heads = params.num_heads;
  shape.max_length = params.width * params.block_size;
  shape.batch_invariant = params.batch_invariant;
  const AttentionStep step = route_gqa(shape, params.num_key_heads, params.head_dim, Card(device, context.max_sms));
  const int tiles = ceil_div(params.heads_per_key, kGqaTile.queries);
  const portable::GqaLaunch items{params,     AttentionScratch::at(context.workspace, step.partials),
                                  step.items, step.pieces,
                                  tiles,      tiles * params.num_key_heads};
  with_half(params, [&]<class Half>(Half) {
    const auto small = params.is_fp8 ? launch<Half, 128, true> : launch<Half, 128, false>;
    const auto large = params.is_fp8 ? launch<Half, 256, true> : launch<Half, 256, false>;
    (params.head_dim == 128 ? small : large)(device, items, step.blocks, context.stream);
  });
  if (step.merge_blocks > 0)
    merge_partials(device, {params, items.scratch, step.pieces}, step.merge_blocks, context.stream);
}

}  // namespace kvsieve::gpu

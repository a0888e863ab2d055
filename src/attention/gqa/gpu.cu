// Grouped-query attention with mma.sync, for compute capability 8.0 and later. A block's warps attend to an item's
// tiles in turn, and then each joins a part of their results.
#include <cfloat>
#include <cstdint>

#include "attention/gpu/kernels.h"
#include "attention/gqa/route.h"
#include "attention/gqa/warp_attention.cuh"
#include "cuda/launch.cuh"

namespace kvsieve::portable {
namespace {

using gpu::Warp;

struct GqaLaunch : GqaParams {
  gpu::AttentionScratch scratch;
  int num_items = 0;
  Divisor pieces;
  Divisor key_head_tiles;  // of the queries that read one key head
  Divisor row_tiles;
  int warps = 0;
};

template <class Attention>
union WarpStorage {
  typename Attention::Tiles tiles;
  struct {
    float4 sums[2 * Attention::kSteps][Warp::kThreads];  // normalised, as the lanes hold them
    float lses[gpu::kGqaQueries];
  } result;
};

template <class Half, bool kIsFp8, class Attention>
__device__ void join(const WarpStorage<Attention>* storage, const GqaLaunch& params, const gpu::WorkItem& item,
                     int key_head, int warp) {
  const auto lse = [&](int part, int row) { return storage[part].result.lses[Warp::lane() / 4 + 8 * row]; };
  float tops[] = {-FLT_MAX, -FLT_MAX};
#pragma unroll 1
  for (int part = Warp::lane() % 4; part < params.warps; part += 4) {
    for (const int row : {0, 1}) tops[row] = fmaxf(tops[row], lse(part, row));
  }
  __syncwarp();
  for (float& top : tops) top = gpu::row_max(top);

  const gpu::ResultRow targets[] = {{params, item, Warp::lane() / 4}, {params, item, Warp::lane() / 4 + 8}};
  const float value_scale = params.values.scale(key_head);
#pragma unroll 1
  for (int step = warp; step < Attention::kSteps; step += params.warps) {
    Square square = {};
    float sums[2] = {};
#pragma unroll 4
    for (int part = 0; part < params.warps; ++part) {
      const float shares[] = {ptx::exp2(lse(part, 0) - tops[0]), ptx::exp2(lse(part, 1) - tops[1])};
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        sums[i] += shares[i];
        const float4 four = storage[part].result.sums[2 * step + i][Warp::lane()];
#pragma unroll
        for (int j = 0; j < 4; ++j) square[4 * i + j] = fmaf((&four.x)[j], shares[j / 2], square[4 * i + j]);
      }
    }
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (!targets[row].exists()) continue;
      const gpu::SoftmaxTotal total{sums[row] == 0.0F ? 0.0F : value_scale * ptx::reciprocal(sums[row]),
                                    tops[row] + ptx::log2(sums[row]), tops[row]};
      item.num_pieces > 1 ? write_row<Half, true, kIsFp8>(targets[row], 16 * step, square, row, total.scale)
                          : write_row<Half, false, kIsFp8>(targets[row], 16 * step, square, row, total.scale);
      if (step == 0 && Warp::lane() % 4 == 0) write_lse(params, item, Warp::lane() / 4 + 8 * row, total);
    }
    __syncwarp();
  }
}

template <class Half, int kDim, bool kIsFp8>
__global__ void __launch_bounds__(gpu::max_gqa_warps(kDim) * Warp::kThreads, 1)
    gqa_kernel(const __grid_constant__ GqaLaunch params) {
  using Attention = WarpAttention<Half, kDim, kIsFp8>;
  constexpr gpu::ItemTile kTile = gpu::gqa_tile(kIsFp8);
  static_assert(kTile.queries == 16 && sizeof(WarpStorage<Attention>) == gpu::gqa_warp_bytes(kDim, kIsFp8));
  auto* const storage = &gpu::dynamic_shared<WarpStorage<Attention>>();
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
    if (params.has_blocks && params.width > 0)
      ptx::prefetch_to_l1(params.picks[row].shifted(key_head * params.picks_head_stride).data);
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
    attention.run(params, item, picks, item.first_key + warp * kTile.keys, params.warps * kTile.keys);
    auto& result = storage[warp].result;
    const gpu::SoftmaxTotal totals[] = {attention.total(0), attention.total(1)};
#pragma unroll
    for (int i = 0; i < 2 * Attention::kSteps; ++i) {
      const float* const sums = attention.sums + 4 * i;
      result.sums[i][Warp::lane()] = {sums[0] * totals[0].scale, sums[1] * totals[0].scale, sums[2] * totals[1].scale,
                                      sums[3] * totals[1].scale};
    }
    if (Warp::lane() % 4 < 2)
      result.lses[Warp::lane() / 4 + Warp::lane() % 4 * 8] = Warp::lane() % 4 == 0 ? totals[0].lse : totals[1].lse;
    __syncthreads();  // the warps' results are written
    join<Half, kIsFp8>(storage, params, item, key_head, warp);
    __syncthreads();  // and read
  }
}

template <class Half, int kDim, bool kIsFp8>
void launch(const gpu::DeviceFacts& device, const GqaLaunch& params, int blocks, void* stream) {
  constexpr std::size_t kWarpBytes = gpu::gqa_warp_bytes(kDim, kIsFp8);
  gpu::launch_dependent<gqa_kernel<Half, kDim, kIsFp8>, gpu::max_gqa_warps(kDim) * kWarpBytes>(
      device, {blocks, params.warps * Warp::kThreads, params.warps * kWarpBytes}, stream, params);
}

}  // namespace
}  // namespace kvsieve::portable

namespace kvsieve::gpu {

void attend(Backend backend, const GqaParams& params, const Context& context) {
  using portable::launch;
  const DeviceFacts& device = current_device_facts();
  AttentionShape shape;
  shape.num_rows = params.num_rows;
  shape.num_heads = params.num_heads;
  shape.max_length = params.width * params.block_size;
  shape.batch_invariant = params.batch_invariant;
  shape.is_packed = params.is_fp8;
  shape.workspace_is_clean = context.workspace_is_clean;
  if (params.has_blocks) shape.num_requests = params.paging.num_requests;
  const Card card(device, context.max_sms);
  if (const auto step = route_by_block(shape, params.num_key_heads, params.head_dim, params.block_size, backend, card))
    return by_block::attend(device, params, *step, context);
  const GqaStep step = route_gqa(shape, params.num_key_heads, params.head_dim, card);
  const int tiles = ceil_div(params.heads_per_key, kGqaQueries);
  const portable::GqaLaunch items{params,     AttentionScratch::at(context.workspace, step.partials),
                                  step.items, step.pieces,
                                  tiles,      tiles * params.num_key_heads,
                                  step.warps};
  with_half(params, [&]<class Half>(Half) {
    const auto small = params.is_fp8 ? launch<Half, 128, true> : launch<Half, 128, false>;
    const auto large = params.is_fp8 ? launch<Half, 256, true> : launch<Half, 256, false>;
    (params.head_dim == 128 ? small : large)(device, items, step.blocks, context.stream);
  });
  if (step.merge_blocks > 0)
    merge_partials(device, {params, items.scratch, step.pieces}, step.merge_blocks, context.stream);
}

}  // namespace kvsieve::gpu

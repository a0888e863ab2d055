// A warpgroup that sums half of each tile's latent values by their weights.
#pragma once

#include <cstdint>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/hopper/wide/storage.cuh"

namespace kvsieve::hopper::wide {

template <class Half, class Launch>
class Summer {
  using Shared = Storage<Launch>;
  static constexpr int kValues = HalfToken::kLatentValues / 2;
  using Sums = float[kValues / 2];

 public:
  __device__ Summer(Shared& storage, const Launch& params, int half)
      : storage_(storage), params_(params), half_(half) {}

  __device__ void run() {
    storage_.jobs.for_each([&](const gpu::WorkItem& item, unsigned) {
      cursor_.advance();  // past the queries
      Sums sums = {};
      gpu::EarlierRowSums<kValues / 2> earlier;
      int keys_before = 0;
      for_tiles(item, cursor_, [&](int) {
        const gpu::Progress progress(keys_before);
        earlier.advance(progress, sums);
        const float2 factors = storage_.mailbox.read(parity_);
        earlier.rescale_rows(progress, factors);
        gpu::rescale(sums, factors);
        add(sums);
        keys_before += Shared::kTileKeys;
      });
      if (gpu::Progress(keys_before - 1).is_long()) earlier.add_to(sums);
      const float2 scales = storage_.mailbox.read(parity_);
      storage_.mailbox.taken.arrive();
      Warp::from_lane(item.num_pieces, 0) > 1 ? write_partial(sums, scales, item) : write(sums, scales, item);
    });
  }

 private:
  __device__ void add(Sums& sums) const {
    const SharedOperand weights(&storage_.weights);
    const SharedOperand values(storage_.tiles[cursor_.stage].panels[half_ * kLatentPanels / 2]);
    begin_steps();
#pragma unroll
    for (int i = 0; i < 2 * kProductSteps; ++i) {
      // In two products, since no instruction may name more registers than a thread is launched with.
      wgmma_transposed_step(*reinterpret_cast<float (*)[kValues / 4]>(sums + i % 2 * kValues / 4), weights.step(i / 2),
                            values.transposed_step(i / 2, Tile::kPanelBytes) + i % 2 * 2 * Tile::kPanelBytes / 16,
                            Half{});
    }
    commit_steps();
    finish_product(sums);
    storage_.mailbox.taken.arrive();
    storage_.stages[cursor_.stage].read.arrive();
  }

  // Four lanes trade their pairs, so that each has eight neighbouring values.
  __device__ static uint4 transposed(uint4 pairs) {
    const auto trade = [](std::uint32_t& low, std::uint32_t& high, int distance) {
      const bool is_upper = (Warp::lane() & distance) != 0;
      const std::uint32_t other = __shfl_xor_sync(Warp::kAll, is_upper ? low : high, distance);
      low = is_upper ? other : low;
      high = is_upper ? high : other;
    };
    trade(pairs.x, pairs.y, 1);
    trade(pairs.z, pairs.w, 1);
    trade(pairs.x, pairs.z, 2);
    trade(pairs.y, pairs.w, 2);
    return pairs;
  }

  __device__ void write(const Sums& sums, float2 scales, const gpu::WorkItem& item) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const gpu::ResultRow target(params_, item, rows_.held() + 8 * row);
      const float scale = row == 0 ? scales.x : scales.y;
      const auto pair = [&](int i) { return gpu::pack_pair<Half>(sums[i] * scale, sums[i + 1] * scale); };
#pragma unroll
      for (int i = 2 * row; i < kValues / 2; i += 16) {
        const uint4 chunk = transposed({pair(i), pair(i + 4), pair(i + 8), pair(i + 12)});
        if (target.exists()) target.write_chunk(sizeof(Half) * (half_ * kValues + i / 16 * 32), chunk);
      }
    }
  }

  __device__ void write_partial(const Sums& sums, float2 scales, const gpu::WorkItem& item) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const gpu::ResultRow target(params_, item, rows_.held() + 8 * row);
      if (!target.exists()) continue;
      const float scale = row == 0 ? scales.x : scales.y;
      const auto bits = [&](int i) { return __float_as_uint(sums[i] * scale); };
#pragma unroll
      for (int i = 2 * row; i < kValues / 2; i += 8) {
        target.write_chunk(sizeof(float) * (half_ * kValues + i / 8 * 16),
                           {bits(i), bits(i + 1), bits(i + 4), bits(i + 5)});
      }
    }
  }

  Shared& storage_;
  const Launch& params_;
  int half_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
  int parity_ = 0;
};

}  // namespace kvsieve::hopper::wide

// A warpgroup that sums half of the values by their weights, with a product for each segment.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/gpu/halves.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace kvsieve::hopper::narrow {

// kEndsPlain is for the second half of V4, whose last segment is in bfloat16.
template <class Shared, bool kEndsPlain = false>
class Summer {
  using Half = typename Shared::Half;
  using Values = float[Shared::kValues];

 public:
  __device__ Summer(Shared& storage, int half) : storage_(storage), first_segment_(half * kOwnSegments) {}

  __device__ void run() {
    storage_.for_jobs([&](typename Shared::Job& job, unsigned index) {
      Values sums[kOwnSegments] = {};
      Earlier earlier[kOwnSegments];
      int keys_before = 0;
      Shared::for_tiles(job.item, cursor_, [&](int) {
        const gpu::Progress progress(keys_before);
#pragma unroll
        for (int own = 0; own < kOwnSegments; ++own) earlier[own].advance(progress, sums[own]);
        stage().weighed.wait(cursor_.parity);
        if (stage().has_keys()) add(sums, earlier, progress);
        stage().summed.arrive();
        keys_before += Shared::kTileKeys;
      });
      if (gpu::Progress(keys_before - 1).is_long()) {
#pragma unroll
        for (int own = 0; own < kOwnSegments; ++own) earlier[own].add_to(sums[own]);
      }
      const bool is_partial = Warp::from_lane(job.item.num_pieces, 0) > 1;
      job.totalled.wait(index / 2 % 2);
      is_partial ? write<true>(sums, job) : write<false>(sums, job);
    });
  }

 private:
  static constexpr int kOwnSegments = kSegments / 2;

  struct QueriesAsColumns {
    __device__ static constexpr int query_index(int value) { return Shared::column_of(value); }
  };
  using Earlier = gpu::EarlierSums<Shared::kValues, Shared::kColumns, QueriesAsColumns>;

  __device__ typename Shared::Stage& stage() const { return storage_.stages[cursor_.stage]; }
  __device__ typename Shared::Tiles& tiles() const { return storage_.tiles[cursor_.stage]; }

  __device__ static constexpr bool is_plain(int own) {
    return !Shared::kIsFp8 || (kEndsPlain && own == kOwnSegments - 1);
  }
  __device__ int group(int own) const {
    return first_segment_ / Shared::kSegmentsPerScale + own / Shared::kSegmentsPerScale;
  }

  __device__ void add(Values (&sums)[kOwnSegments], Earlier (&earlier)[kOwnSegments], gpu::Progress progress) const {
    if (Warp::from_lane(stage().rescales, 0) != 0) {
      float factors[Shared::kColumns];
      stage().factors.load(factors);
#pragma unroll
      for (int own = 0; own < kOwnSegments; ++own) {
        const float of_group = is_plain(own) ? 1.0F : stage().group_factors[group(own)];
#pragma unroll
        for (int i = 0; i < Shared::kValues; ++i) sums[own][i] *= factors[Shared::column_of(i)] * of_group;
        if (!progress.is_long()) continue;
#pragma unroll
        for (int i = 0; i < Shared::kColumns; ++i) earlier[own].rescale(i, factors[i] * of_group);
      }
    }
    start_adding(sums, tiles().keys);
    wait_for_products<0>();
#pragma unroll
    for (Values& values : sums) take_results(values);
  }

  __device__ void start_adding(Values (&sums)[kOwnSegments], const Tile& tile) const {
    const SharedOperand weights(&tiles().weights);
    begin_steps();
#pragma unroll
    for (int own = 0; own < kOwnSegments; ++own) {
      const SharedOperand values(tile.panels[first_segment_ + own]);
#pragma unroll
      for (int i = 0; i < kProductSteps; ++i)
        wgmma_step<true, true>(sums[own], values.transposed_step(i, Tile::kPanelBytes), weights.step(i), Half{});
    }
    commit_steps();
  }

  // A warp takes 16 values of each segment. Of FP8 values, the even ones become its first eight rows.
  template <class Keys>
  __device__ void start_adding(Values (&sums)[kOwnSegments], const Keys& tile) const {
    uint4 words[2];
    uint4 ratios[2];
    const auto load = [&](int own) {
      const std::uint8_t* bytes = tile.rows[Warp::lane()] + (first_segment_ + own) * kPanelValues + rows_.first();
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        words[i] = ptx::load_matrices<true>(bytes + i * Warp::kThreads * Keys::kRowBytes);
        if (!Shared::kHasSpareRegisters || own % Shared::kSegmentsPerScale == 0)
          ratios[i] = reinterpret_cast<const uint4*>(stage().ratios[group(own)])[Warp::lane() % 4 * 2 + i];
      }
    };
#pragma unroll
    for (int own = 0; own < kOwnSegments; ++own) {
      uint4 values[kProductSteps];
      if (is_plain(own)) {
#pragma unroll
        for (int i = 0; i < kProductSteps; ++i) {
          const uint4 square = tile.template square<true>(Keys::kPlainByte + 2 * rows_.first(), 16 * i);
          values[i] = {square.x, square.z, square.y, square.w};
        }
        start<Half>(sums[own], values, 1);
        continue;
      }
      if (own == 0 || !Shared::kHasSpareRegisters) load(own);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        values[2 * i] = widen(words[i].x, ratios[i].x, words[i].y, ratios[i].y);
        values[2 * i + 1] = widen(words[i].z, ratios[i].z, words[i].w, ratios[i].w);
      }
      if (Shared::kHasSpareRegisters && own + 1 < kOwnSegments && !is_plain(own + 1)) load(own + 1);
      start<__half>(sums[own], values, 0);
      wait_for_products<1>();  // frees the registers of the segment before
    }
  }

  template <class Operand>
  __device__ void start(Values& sums, const uint4 (&values)[kProductSteps], int weights_panel) const {
    const SharedOperand weights(tiles().weights.panels[weights_panel]);
    begin_steps();
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i) wgmma_step<true>(sums, values[i], weights.step(i), Operand{});
    commit_steps();
  }

  __device__ static uint4 widen(std::uint32_t first_keys, std::uint32_t first_ratios, std::uint32_t last_keys,
                                std::uint32_t last_ratios) {
    const auto times = [](std::uint32_t pair, std::uint32_t ratios) {
      const __half2 product = __hmul2(reinterpret_cast<const __half2&>(pair), reinterpret_cast<const __half2&>(ratios));
      return reinterpret_cast<const std::uint32_t&>(product);
    };
    const uint2 first = gpu::widen_transposed_e4m3(first_keys);
    const uint2 last = gpu::widen_transposed_e4m3(last_keys);
    return {times(first.x, first_ratios), times(first.y, first_ratios), times(last.x, last_ratios),
            times(last.y, last_ratios)};
  }

  // After a plain product a lane's two values are eight apart, so it trades one with the lane that has the next row.
  template <bool kIsPartial>
  __device__ void write(const Values (&sums)[kOwnSegments], const typename Shared::Job& job) const {
    const int row = Warp::lane() / 4;
    const bool is_odd = row % 2 != 0;
    float units[kOwnSegments];
#pragma unroll
    for (int own = 0; own < kOwnSegments; ++own) units[own] = is_plain(own) ? 1.0F : job.group_units[group(own)];
    typename Shared::Result next = job.results[Shared::query_of(0)];
#pragma unroll
    for (int column = 0; column < Shared::kColumns; ++column) {
      const typename Shared::Result result = next;
      if (column + 1 < Shared::kColumns) next = job.results[Shared::query_of(column + 1)];
      float2 pairs[kOwnSegments];
#pragma unroll
      for (int own = 0; own < kOwnSegments; ++own) {
        const float* values = sums[own] + column / 2 * 4 + column % 2;
        const float2 pair{values[0] * (result.scale * units[own]), values[2] * (result.scale * units[own])};
        const float other = is_plain(own) ? __shfl_xor_sync(Warp::kAll, is_odd ? pair.x : pair.y, 4) : 0.0F;
        pairs[own] = is_plain(own) ? float2{is_odd ? other : pair.x, is_odd ? pair.y : other} : pair;
      }
      if (!result.row.exists()) continue;
#pragma unroll
      for (int own = 0; own < kOwnSegments; ++own) {
        result.row.template write_pair<Half, kIsPartial>((first_segment_ + own) * kPanelValues + rows_.first(),
                                                         is_plain(own) ? row / 2 + 4 * is_odd : row, pairs[own].x,
                                                         pairs[own].y);
      }
    }
  }

  Shared& storage_;
  int first_segment_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
};

}  // namespace kvsieve::hopper::narrow

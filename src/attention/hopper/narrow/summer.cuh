// A warpgroup that sums half of the values by their weights, with a product for each segment.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "common/wgmma.cuh"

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
      Shared::for_tiles(job.item, cursor_, [&](int) {
        stage().weighed.wait(cursor_.parity);
        if (stage().has_keys()) add(sums);
        Shared::arrive(stage().summed);
      });
      const bool is_partial = Warp::from_lane(job.item.num_pieces, 0) > 1;
      job.totalled.wait(index / 2 % 2);
      is_partial ? write<true>(sums, job) : write<false>(sums, job);
    });
  }

 private:
  static constexpr int kOwnSegments = kSegments / 2;

  __device__ typename Shared::Stage& stage() const { return storage_.stages[cursor_.stage]; }
  __device__ typename Shared::Tiles& tiles() const { return storage_.tiles[cursor_.stage]; }

  __device__ static constexpr bool is_plain(int own) {
    return !Shared::kIsFp8 || (kEndsPlain && own == kOwnSegments - 1);
  }
  __device__ int group(int own) const { return first_segment_ / Shared::kGroupSegments + own / Shared::kGroupSegments; }

  __device__ void add(Values (&sums)[kOwnSegments]) const {
    if (Warp::from_lane(stage().rescales, 0) != 0) {
      float factors[Shared::kColumns];
      stage().factors.load(factors);
#pragma unroll
      for (int own = 0; own < kOwnSegments; ++own) {
        const float of_group = is_plain(own) ? 1.0F : stage().group_factors[group(own)];
#pragma unroll
        for (int i = 0; i < Shared::kValues; ++i) sums[own][i] *= factors[Shared::column_of(i)] * of_group;
      }
    }
#pragma unroll
    for (int own = 0; own < kOwnSegments; ++own) {
      if constexpr (Shared::kIsFp8) {
        if (!is_plain(own)) {
          start_fp8(sums[own], own);
          continue;
        }
      }
      start_plain(sums[own], Shared::kIsFp8 ? kPlainPanel : first_segment_ + own);
    }
    wait_for_products<0>();
#pragma unroll
    for (Values& values : sums) take_results(values);
  }

  __device__ void start_plain(Values& sums, int panel) const {
    const SharedOperand values(tiles().keys.panels[panel]);
    const SharedOperand weights(tiles().weights.panels[Shared::kIsV4]);
    begin_steps();
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i)
      wgmma_step<true, true>(sums, values.transposed_step(i, Tile::kPanelBytes), weights.step(i), Half{});
    commit_steps();
  }

  // A warp takes 16 of the segment's values. The even ones become its first eight rows.
  __device__ void start_fp8(Values& sums, int own) const {
    const std::uint8_t* bytes = tiles().keys.panels[first_segment_ / 2 + own / 2] +
                                gpu::swizzled_offset(Warp::lane(), own % 2 * kPanelValues + rows_.first());
    const auto* ratios = reinterpret_cast<const uint4*>(stage().ratios[group(own)]);
    uint4 values[kProductSteps];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 words = ptx::load_matrices<true>(bytes + i * Warp::kThreads * 128);
      const uint4 pairs = ratios[Warp::lane() % 4 * 2 + i];
      values[2 * i] = widen(words.x, pairs.x, words.y, pairs.y);
      values[2 * i + 1] = widen(words.z, pairs.z, words.w, pairs.w);
    }
    const SharedOperand weights(tiles().weights.panels[0]);
    begin_steps();
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i) wgmma_step<true>(sums, values[i], weights.step(i), __half{});
    commit_steps();
    wait_for_products<1>();  // frees the registers of the segment before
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

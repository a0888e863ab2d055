// A warp's 16 rows of half a tile, whose tokens come in FP8. They land in the panels that they will fill, and are
// unpacked there to bfloat16: each 128 bytes in the first of their two panels, and the scales in the half's second.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "attention/gpu/halves.cuh"
#include "attention/hopper/tile.cuh"
#include "attention/hopper/warp_rows.cuh"
#include "formats/token_formats.h"

namespace kvsieve::hopper::wide {

template <class Format>
class PackedHalf {
 public:
  __device__ PackedHalf(Tile& tile, int half, const WarpRows& rows)
      : rows_(tile.panels[half * kPanels] + rows.first() * 128), half_(half) {}

  // One group of copies, from what the lanes have looked up. The second half's bfloat16 values go to their place.
  __device__ void start_loading(const std::uint16_t* looked_up) const {
    const int byte = Warp::lane() % 8 * 16;
#pragma unroll
    for (int i = 0; i < WarpRows::kCount; i += 4) {
      const int row = i + Warp::lane() / 8;
      const auto* token = reinterpret_cast<const std::uint8_t*>(gpu::pointer_from_lane(looked_up, row));
      const std::uint8_t* own = token + half_ * kLatentDim / 2 + byte;
      const auto copy = [&](void* target, int offset) {
        ptx::copy_async_or_zero(target, own + offset, token != nullptr);
      };
      copy(row_of(0, row) + byte, 0);
      if (!ends_plain() || byte < kPanelValues) copy(row_of(2, row) + byte, 128);
      if (half_ == 1) copy(at(Format::kEndsPlain ? 3 : 4, row, byte), Format::kPlainByte - kLatentDim / 2);
    }
    if (WarpRows::looks_up_rest()) {
      ptx::copy_async_or_zero<2 * sizeof(Scales)>(at(1, Warp::lane() % WarpRows::kCount, 0), looked_up,
                                                  looked_up != nullptr);
    }
    ptx::commit_copies();
  }

  // Once all of the warp's copies have landed. Eight lanes take a row. Every other eight take each two panels in the
  // opposite order, so that they read other banks.
  __device__ void unpack() const {
    const int byte = Warp::lane() % 8 * 8;
    const int flip = Warp::lane() / 8 % 2;
#pragma unroll 1
    for (int first = 0; first < WarpRows::kCount; first += 4) {
      const int row = first + Warp::lane() / 8;
      const Scales scales = reinterpret_cast<const Scales*>(at(1, row, 0))[half_];
      uint2 packed[kPanels];
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        packed[i] = *reinterpret_cast<const uint2*>(row_of(i & 2, row) + (i % 2 ^ flip) * kPanelValues + byte);
      __syncwarp();  // the row is read
#pragma unroll
      for (int i = 0; i < kPanels; ++i) {
        const int panel = (i & 2) + (i % 2 ^ flip);
        const float scale = scale_of(scales, kHasByteScales ? panel : i);
        const uint2 low = scaled(packed[i].x, scale);
        const uint2 high = scaled(packed[i].y, scale);
        if (panel < kPanels - 1 || !ends_plain())
          *reinterpret_cast<uint4*>(at(panel, row, 2 * byte)) = {low.x, low.y, high.x, high.y};
      }
    }
  }

 private:
  static constexpr int kPanels = kLatentPanels / 2;
  static constexpr bool kHasByteScales = std::is_same_v<typename Format::Scale, Ue8m0Scale>;  // one for each panel
  using Scales = std::conditional_t<kHasByteScales, std::uint32_t, float2>;                   // of a half

  __device__ bool ends_plain() const { return Format::kEndsPlain && half_ == 1; }

  __device__ std::uint8_t* row_of(int panel, int row) const { return rows_ + panel * Tile::kPanelBytes + row * 128; }

  __device__ std::uint8_t* at(int panel, int row, int byte) const {
    return rows_ + panel * Tile::kPanelBytes + gpu::swizzled_offset(row, byte);
  }

  __device__ static float scale_of(float2 scales, int panel) { return panel < 2 ? scales.x : scales.y; }
  __device__ static float scale_of(std::uint32_t scales, int panel) { return gpu::ue8m0_scale(scales, panel); }

  __device__ static uint2 scaled(std::uint32_t four, float scale) {
    const auto of_pair = [&](std::uint32_t pair) {
      const float2 values = __half22float2(reinterpret_cast<const __half2&>(pair));
      return gpu::pack_pair<__nv_bfloat16>(values.x * scale, values.y * scale);
    };
    const uint2 pairs = gpu::widen_e4m3(four);
    return {of_pair(pairs.x), of_pair(pairs.y)};
  }

  std::uint8_t* rows_;
  int half_;
};

}  // namespace kvsieve::hopper::wide

// A tile of queries or keys in shared memory, as wgmma reads it.
#pragma once

#include <cstdint>

#include "cuda/ptx/sm80.cuh"
#include "cuda/ptx/swizzle.cuh"
#include "cuda/team.cuh"
#include "formats/tokens/half.h"

namespace kvsieve::hopper {

using gpu::Warp;

inline constexpr int kPanelValues = 64;
inline constexpr int kLatentPanels = HalfToken::kLatentValues / kPanelValues;  // the rope values are the next panel

// A panel holds 128 bytes of every vector, as swizzled rows.
template <int kNumPanels, int kNumRows = 64>
struct alignas(1024) Panels {
  static constexpr int kRows = kNumRows;
  static constexpr int kPanelBytes = kRows * 128;

  std::uint8_t panels[kNumPanels][kPanelBytes];

  // The lane's row for load_matrices and store_matrices, on 16 rows and the 32 bytes from 32 * step on. The matrices
  // go down and then across.
  __device__ std::uint8_t* square(int first_row, int step) {
    return panels[step / 4] + first_row * 128 +
           (gpu::swizzled_offset(Warp::lane() % 16, Warp::lane() / 16 * 16) ^ step % 4 * 32);
  }

  // The lane's 16 bytes, where eight lanes take a row of a panel.
  __device__ std::uint8_t* chunk(int panel, int row) {
    return panels[panel] + gpu::swizzled_offset(row, Warp::lane() % 8 * 16);
  }

  // Eight lanes start to copy a vector into so many panels. A null vector is all zeros.
  template <int kPanels>
  __device__ void start_loading(int first_panel, int row, const std::uint16_t* vector) {
    std::uint8_t* target = chunk(first_panel, row);
    const std::uint16_t* source = vector + Warp::lane() % 8 * 8;
#pragma unroll
    for (int i = 0; i < kPanels; ++i)
      ptx::copy_async_or_zero(target + i * kPanelBytes, source + i * kPanelValues, vector != nullptr);
  }
};

// 64 vectors of 16-bit values.
using Tile = Panels<kLatentPanels + 1>;

}  // namespace kvsieve::hopper

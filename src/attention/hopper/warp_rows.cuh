// The 16 rows of a tile that a warp loads, and whose results it holds.
#pragma once

#include <cstdint>

#include "attention/gpu/places.cuh"
#include "attention/hopper/tile.cuh"
#include "cuda/ptx/wgmma.cuh"
#include "cuda/team.cuh"

namespace kvsieve::hopper {

class WarpRows {
 public:
  static constexpr int kCount = 16;

  __device__ WarpRows() : first_((Warp::uniform_index() & (kWarpgroupWarps - 1)) * kCount) {}

  __device__ int first() const { return first_; }

  // Four lanes hold results of this row, and of the one 8 further on.
  __device__ int held() const { return first_ + Warp::lane() / 4; }
  __device__ static int quad() { return static_cast<int>(threadIdx.x % kWarpgroupThreads / 4); }

  // The first 16 lanes each look up a row's values, and the others the rest of it.
  __device__ int looked_up() const { return first_ + Warp::lane() % kCount; }
  __device__ static bool looks_up_rest() { return Warp::lane() >= kCount; }

  // Starts to copy the vectors that were looked up into so many latent panels, and into the rope panel if asked.
  template <int kPanels>
  __device__ void start_loading(Tile& tile, int first_panel, bool with_rope, const std::uint16_t* vector) const {
    if (vector != nullptr && Warp::lane() < kCount) vector += first_panel * kPanelValues;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const int row = i + Warp::lane() / 8;
      const std::uint16_t* latent = gpu::pointer_from_lane(vector, row);
      const std::uint16_t* rope = gpu::pointer_from_lane(vector, kCount + row);
      tile.start_loading<kPanels>(first_panel, first_ + row, latent);
      if (with_rope) tile.start_loading<1>(kLatentPanels, first_ + row, rope);
    }
  }

 private:
  int first_;
};

}  // namespace kvsieve::hopper

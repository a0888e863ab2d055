// The third step: a worker sums one segment of the values by their weights.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/hopper/clustered/storage.cuh"

namespace kvsieve::hopper::clustered {

// A segment of a tile in registers. A lane's two rows are neighbouring values of FP8 keys, and values eight apart of
// plain ones.
template <class Shared>
class SegmentValues {
  using Sums = Product<Shared::kOctets>;
  static constexpr int kParts = kPanelValues / 16;
  static constexpr int kSteps = Shared::kTileKeys / 16;

 public:
  // Before the weights are there, so that widening fills the waits of the second step.
  __device__ SegmentValues(typename Shared::Keys& tile, int segment) : segment_(segment) {
    if (Shared::is_plain(segment)) {
#pragma unroll
      for (int i = 0; i < kSteps * kParts; ++i) {
        const uint4 square = plain_square<true>(tile, i / kParts * 16, segment * kPanelValues + i % kParts * 16);
        squares_[i / kParts][i % kParts] = {square.x, square.z, square.y, square.w};
      }
    } else if constexpr (Shared::Format::kIsPacked) {
#pragma unroll
      for (int i = 0; i < kSteps * kParts; i += 2) {
        const uint4 bytes = tile.template square<true>(segment * kPanelValues + i % kParts * 16, i / kParts * 16);
        squares_[i / kParts][i % kParts] = widen(bytes.x, bytes.y);
        squares_[i / kParts][i % kParts + 1] = widen(bytes.z, bytes.w);
      }
    }
  }

  // Keeps the compiler from leaving the widening until later.
  __device__ void finish_widening() {
#pragma unroll
    for (int i = 0; i < kSteps * kParts; ++i) {
      uint4& square = squares_[i / kParts][i % kParts];
      asm volatile("" : "+r"(square.x), "+r"(square.y), "+r"(square.z), "+r"(square.w));
    }
  }

  __device__ void add_to(typename Shared::Sums& sums, const Shared& storage) const {
    const int block = static_cast<unsigned>(segment_) / Shared::kSegmentsPerScale;
    uint4 weights[kSteps];
#pragma unroll
    for (int step = 0; step < kSteps; ++step) weights[step] = Sums::load_heads(storage.steps.weights[block], 32 * step);
    for (Sums& part : sums)
      part.for_each(storage.factors[block], [&](int octet, int i, float factor) { part.values[octet][i] *= factor; });
    const auto add = [&]<class Operand>(Operand) {
#pragma unroll
      for (int i = 0; i < kSteps * kParts; ++i)
        sums[i % kParts].template add<Operand>(squares_[i / kParts][i % kParts], weights[i / kParts]);
    };
    Shared::is_plain(segment_) ? add(typename Shared::Half{}) : add(__half{});
  }

 private:
  __device__ static uint4 widen(std::uint32_t first_keys, std::uint32_t last_keys) {
    const uint2 first = gpu::widen_transposed_e4m3(first_keys);
    const uint2 last = gpu::widen_transposed_e4m3(last_keys);
    return {first.x, first.y, last.x, last.y};
  }

  int segment_;
  uint4 squares_[kSteps][kParts];
};

// A chunk has two pairs of values that are 16 apart.
template <class Shared>
__device__ __forceinline__ void send_sums(const Join<Shared::kTileQueries>& join, const typename Shared::Sums& sums,
                                          const Shared& storage, int segment) {
  const bool is_odd = Warp::lane() / 4 % 2 != 0;
  const auto neighbours = [&](const Product<Shared::kOctets>& part, int octet, int i) {
    const float2 pair{part.values[octet][i], part.values[octet][i + 2]};
    if (!Shared::is_plain(segment)) return pair;
    const float other = __shfl_xor_sync(Warp::kAll, is_odd ? pair.x : pair.y, 4);
    return is_odd ? float2{other, pair.y} : float2{pair.x, other};
  };
#pragma unroll
  for (int i = 0; i < Join<Shared::kTileQueries>::kWorkerChunks; ++i) {
    const float unit = storage.units[segment / Shared::kSegmentsPerScale][own_head(i / 4, i / 2)];
    const float2 low = neighbours(sums[i % 2 * 2], i / 4, i / 2 % 2);
    const float2 high = neighbours(sums[i % 2 * 2 + 1], i / 4, i / 2 % 2);
    join.send_chunk(segment, i, {low.x * unit, low.y * unit, high.x * unit, high.y * unit});
  }
}

template <class Shared>
__device__ __forceinline__ void write_results(const Join<Shared::kTileQueries>& join, int worker) {
  join.write(worker, [](const gpu::ResultRow& target, int segment, int half, float4 four) {
    const int row = Warp::lane() / 4;
    const int pair = Shared::is_plain(segment) ? row / 2 + row % 2 * 4 : row;
    const int value = segment * kPanelValues + half * 32;
    target.write_pair<typename Shared::Half, false>(value, pair, four.x, four.y);
    target.write_pair<typename Shared::Half, false>(value + 16, pair, four.z, four.w);
  });
}

}  // namespace kvsieve::hopper::clustered

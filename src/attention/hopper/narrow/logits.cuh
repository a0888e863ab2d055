// The weigher's products of a tile of keys with the queries.
//
// FP8 values are widened to float16 in registers, which is exact, and each group's product is scaled in float32.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "common/wgmma.cuh"

namespace kvsieve::hopper::narrow {

inline constexpr int kWeigherBarrier = 1;

__device__ __forceinline__ void sync_weigher() { ptx::named_barrier<kWeigherBarrier, kWarpgroupThreads>(); }

template <class Shared>
class Logits {
  using Half = typename Shared::Half;
  using Values = float[Shared::kValues];
  static constexpr int kQueries = Shared::kTileQueries;

 public:
  __device__ Logits(Shared& storage, const WarpRows& rows) : storage_(storage), rows_(rows) {}

  // Eight lanes take a query. Those past the item's last are zeros.
  __device__ void load_queries(const QueryParams& params, const gpu::WorkItem& item) const {
#pragma unroll 1
    for (int index = thread() / 8; index < kQueries; index += kWarpgroupThreads / 8) {
      const std::uint16_t* latent = query_vector(params, params.queries.latent, item, index);
      const std::uint16_t* rope = query_vector(params, params.queries.rope, item, index);
      ptx::wait_for_earlier_kernels();
      storage_.queries.template start_loading<kLatentPanels>(0, index, latent);
      if constexpr (!Shared::kIsV4) storage_.queries.template start_loading<1>(kLatentPanels, index, rope);
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
    if constexpr (Shared::kIsFp8) {
      sync_weigher();  // they have landed
#pragma unroll 1
      for (int index = thread() % 16; index < kQueries; index += 16) narrow_segment(index, thread() / 16);
    }
    ptx::fence_async_proxy();  // the tensor cores read them next
    sync_weigher();
  }

  // Calls meanwhile() before its last wait.
  template <class Meanwhile>
  __device__ void multiply(Values& logits, int stage, Meanwhile meanwhile) const {
    if constexpr (Shared::kIsFp8) return multiply_fp8(logits, stage, meanwhile);
    begin_steps();
    start_plain<false>(logits, stage, 0, 0);
#pragma unroll
    for (int panel = 1; panel <= kLatentPanels; ++panel) start_plain<true>(logits, stage, panel, panel);
    commit_steps();
    meanwhile();
    finish_product(logits);
  }

  // A group's scale for the lane's first or second key.
  __device__ float scale(int stage, int row, int group) const {
    const std::uint8_t* scales = storage_.stages[stage].scales[rows_.held() + 8 * row];
    return Shared::kIsV4 ? gpu::ue8m0_scale(scales[group], 0) : reinterpret_cast<const float*>(scales)[group];
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }

  __device__ std::uint64_t query_step(int panel, int step) const {
    return SharedOperand(&storage_.queries).step(panel * kQueries * 128 / 32 + step);
  }

  // A lane gets four neighbouring values of an FP8 key, where a product expects two and two more eight further on. The
  // queries are put in that order too.
  __device__ void narrow_segment(int index, int segment) const {
    const auto chunk = [&](int i) {
      return reinterpret_cast<uint4*>(storage_.queries.panels[segment] + gpu::swizzled_offset(index, 16 * i));
    };
    uint4 chunks[8];
    gpu::QueryUnit unit;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      chunks[i] = *chunk(i);
      for (const std::uint32_t pair : {chunks[i].x, chunks[i].y, chunks[i].z, chunks[i].w}) unit.include(pair);
    }
    if (Shared::kGroupSegments == 2) unit.include_lane(16);
    if (segment >= Shared::kFp8Segments) return;
    storage_.query_units[segment / Shared::kGroupSegments].values[index] = unit.unit();
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint4 a = chunks[i];
      const uint4 b = chunks[i + 1];
      *chunk(i) = {unit.in_units(a.x), unit.in_units(a.z), unit.in_units(b.x), unit.in_units(b.z)};
      *chunk(i + 1) = {unit.in_units(a.y), unit.in_units(a.w), unit.in_units(b.y), unit.in_units(b.w)};
    }
  }

  template <bool kAccumulate>
  __device__ void start_plain(Values& product, int stage, int key_panel, int query_panel) const {
    const SharedOperand keys(&storage_.tiles[stage].keys);
    const int first = key_panel * Tile::kPanelBytes / 32;
    wgmma_step<kAccumulate>(product, keys.step(first), query_step(query_panel, 0), Half{});
#pragma unroll
    for (int i = 1; i < kProductSteps; ++i)
      wgmma_step<true>(product, keys.step(first + i), query_step(query_panel, i), Half{});
  }

  // The tensor cores work on one panel while the next is widened, and the one before is added.
  template <class Meanwhile>
  __device__ void multiply_fp8(Values& logits, int stage, Meanwhile meanwhile) const {
    constexpr int kPanelGroups = Shared::kGroups / kPlainPanel;
    Values products[2][kPanelGroups];
    const auto add_panel = [&](int panel) {
#pragma unroll
      for (int group = panel * kPanelGroups; group < (panel + 1) * kPanelGroups; ++group) {
        if (group * Shared::kGroupSegments < Shared::kFp8Segments)
          add_group(logits, products[panel % 2][group % kPanelGroups], stage, group);
      }
    };
    begin_steps();
    start_plain<false>(logits, stage, kPlainPanel, Shared::kFp8Segments);
    commit_steps();
#pragma unroll
    for (int panel = 0; panel < kPlainPanel; ++panel) {
      const int steps = lesser(Shared::kFp8Segments - 2 * panel, 2) * kProductSteps;
      uint4 keys[2 * kProductSteps];
#pragma unroll
      for (int i = 0; i < steps; i += 2) {
        const uint4 bytes = ptx::load_matrices(storage_.tiles[stage].keys.square(rows_.first(), 4 * panel + i / 2));
        keys[i] = widen(bytes.x, bytes.y);
        keys[i + 1] = widen(bytes.z, bytes.w);
      }
      begin_steps();
#pragma unroll
      for (int i = 0; i < steps; ++i) {
        constexpr int kGroupSteps = Shared::kGroupSegments * kProductSteps;
        Values& product = products[panel % 2][i / kGroupSteps];
        const std::uint64_t queries = query_step(2 * panel + i / kProductSteps, i % kProductSteps);
        i % kGroupSteps == 0 ? wgmma_step<false>(product, keys[i], queries, __half{})
                             : wgmma_step<true>(product, keys[i], queries, __half{});
      }
      commit_steps();
      wait_for_products<1>();
      panel == 0 ? take_results(logits) : add_panel(panel - 1);
    }
    meanwhile();
    wait_for_products<0>();
    add_panel(kPlainPanel - 1);
  }

  __device__ static uint4 widen(std::uint32_t first_key, std::uint32_t second_key) {
    const uint2 first = gpu::widen_e4m3(first_key);
    const uint2 second = gpu::widen_e4m3(second_key);
    return {first.x, second.x, first.y, second.y};
  }

  __device__ void add_group(Values& logits, Values& product, int stage, int group) const {
    const float scales[] = {scale(stage, 0, group), scale(stage, 1, group)};
    float units[Shared::kColumns];
    storage_.query_units[group].load(units);
    take_results(product);
#pragma unroll
    for (int i = 0; i < Shared::kValues; ++i)
      logits[i] = fmaf(product[i] * units[Shared::column_of(i)], scales[Shared::row_of(i)], logits[i]);
  }

  Shared& storage_;
  WarpRows rows_;
};

}  // namespace kvsieve::hopper::narrow

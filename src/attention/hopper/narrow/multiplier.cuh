// The warpgroup that loads an item's queries, and multiplies each tile of keys with them.
//
// FP8 values are widened to float16 in registers, which is exact, and each group's product is scaled in float32.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/hopper/narrow/storage.cuh"
#include "cuda/launch.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace kvsieve::hopper::narrow {

template <class Shared>
class Multiplier {
  using Half = typename Shared::Half;
  using Values = float[Shared::kValues];
  static constexpr int kQueries = Shared::kTileQueries;

 public:
  __device__ Multiplier(Shared& storage, const QueryParams& params) : storage_(storage), params_(params) {}

  __device__ void run() {
    storage_.for_jobs([&](typename Shared::Job& job, unsigned) {
      load_queries(job.item);
      Shared::for_tiles(job.item, cursor_, [&](int) {
        stage().landed.wait(cursor_.parity);
        if (stage().has_keys()) multiply();
        stage().multiplied.arrive();
      });
      sync();  // the queries are read
    });
  }

 private:
  __device__ static int thread() { return static_cast<int>(threadIdx.x % kWarpgroupThreads); }
  __device__ static void sync() { ptx::named_barrier<kMultiplierBarrier, kWarpgroupThreads>(); }

  __device__ typename Shared::Stage& stage() const { return storage_.stages[cursor_.stage]; }
  __device__ typename Shared::Tiles& tiles() const { return storage_.tiles[cursor_.stage]; }

  // Eight lanes take a query. Those past the item's last are zeros.
  __device__ void load_queries(const gpu::WorkItem& item) const {
#pragma unroll 1
    for (int index = thread() / 8; index < kQueries; index += kWarpgroupThreads / 8) {
      const std::uint16_t* latent = query_vector(params_, params_.queries.latent, item, index);
      const std::uint16_t* rope = query_vector(params_, params_.queries.rope, item, index);
      gpu::wait_for_earlier_kernels();
      storage_.queries.template start_loading<kLatentPanels>(0, index, latent);
      if constexpr (Shared::Format::kHasRope) storage_.queries.template start_loading<1>(kLatentPanels, index, rope);
    }
    ptx::commit_copies();
    ptx::wait_copies<0>();
    if constexpr (Shared::kIsFp8) {
      sync();  // they have landed
#pragma unroll 1
      for (int index = thread() % 16; index < kQueries; index += 16) segment_to_half(index, thread() / 16);
    }
    ptx::fence_async_proxy();  // the tensor cores read them next
    sync();
  }

  __device__ std::uint64_t query_step(int panel, int step) const {
    return SharedOperand(&storage_.queries).step(panel * kQueries * 128 / 32 + step);
  }

  // A lane gets four neighbouring values of an FP8 key, where a product expects two and two more eight further on. The
  // queries are put in that order too.
  __device__ void segment_to_half(int index, int segment) const {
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
    if (Shared::kSegmentsPerScale == 2) unit.include_lane(16);
    if (segment >= Shared::kFp8Segments) return;
    storage_.query_units[segment / Shared::kSegmentsPerScale].values[index] = unit.unit();
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const uint4 a = chunks[i];
      const uint4 b = chunks[i + 1];
      *chunk(i) = {unit.in_units(a.x), unit.in_units(a.z), unit.in_units(b.x), unit.in_units(b.z)};
      *chunk(i + 1) = {unit.in_units(a.y), unit.in_units(a.w), unit.in_units(b.y), unit.in_units(b.w)};
    }
  }

  __device__ void multiply() const {
    Values logits;
    multiply(logits, tiles().keys);
#pragma unroll
    for (int i = 0; i < Shared::kValues; i += 4)
      tiles().four_logits(rows_, i / 4) = {logits[i], logits[i + 1], logits[i + 2], logits[i + 3]};
  }

  __device__ void multiply(Values& logits, const Tile& tile) const {
    const SharedOperand keys(&tile);
    ptx::fence_async_proxy();  // the tensor cores read the keys next
    begin_steps();
    wgmma_step<false>(logits, keys.step(0), query_step(0, 0), Half{});
#pragma unroll
    for (int i = 1; i < (kLatentPanels + 1) * kProductSteps; ++i) {
      const int panel = i / kProductSteps;
      wgmma_step<true>(logits, keys.step(panel * Tile::kPanelBytes / 32 + i % kProductSteps),
                       query_step(panel, i % kProductSteps), Half{});
    }
    commit_steps();
    finish_product(logits);
  }

  // Starts a product with the queries from this panel on.
  template <class Operand, int kSteps>
  __device__ void start(Values& product, bool accumulates, const uint4 (&keys)[kSteps], int panel) const {
    begin_steps();
#pragma unroll
    for (int i = 0; i < kSteps; ++i) {
      const std::uint64_t queries = query_step(panel + i / kProductSteps, i % kProductSteps);
      accumulates || i > 0 ? wgmma_step<true>(product, keys[i], queries, Operand{})
                           : wgmma_step<false>(product, keys[i], queries, Operand{});
    }
    commit_steps();
  }

  // The tensor cores work on one batch of segments while the next is widened, and the group before is added.
  template <class Keys>
  __device__ void multiply(Values& logits, const Keys& tile) const {
    constexpr int kBatch = Shared::kHasSpareRegisters ? Shared::kSegmentsPerScale : 1;
    Values products[2];
    uint4 bytes[2 * kBatch];
    const auto load = [&](int segment) {
      for (int i = 0; i < 2 * kBatch; ++i) bytes[i] = tile.square(segment * kPanelValues + 32 * i, rows_.first());
    };
    uint4 plain[kProductSteps];
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i) plain[i] = tile.square(Keys::kPlainByte + 32 * i, rows_.first());
    if (Shared::kHasSpareRegisters) load(0);
    start<Half>(logits, false, plain, Shared::kFp8Segments);
#pragma unroll
    for (int segment = 0; segment < Shared::kFp8Segments; segment += kBatch) {
      const int group = segment / Shared::kSegmentsPerScale;
      const bool starts_group = segment % Shared::kSegmentsPerScale == 0;
      if (!Shared::kHasSpareRegisters) load(segment);
      uint4 keys[kBatch * kProductSteps];
#pragma unroll
      for (int i = 0; i < 2 * kBatch; ++i) {
        keys[2 * i] = widen(bytes[i].x, bytes[i].y);
        keys[2 * i + 1] = widen(bytes[i].z, bytes[i].w);
      }
      Factors factors;
      if (Shared::kHasSpareRegisters && segment + kBatch < Shared::kFp8Segments) load(segment + kBatch);
      if (Shared::kHasSpareRegisters && group > 0) factors = factors_of(group - 1);
      start<__half>(products[group % 2], !starts_group, keys, segment);
      wait_for_products<1>();
      if (segment == 0) take_results(logits);
      if (starts_group && group > 0)
        add(logits, products[(group - 1) % 2], Shared::kHasSpareRegisters ? factors : factors_of(group - 1));
    }
    constexpr int kLastGroup = (Shared::kFp8Segments - 1) / Shared::kSegmentsPerScale;
    const Factors factors = factors_of(kLastGroup);
    wait_for_products<0>();
    add(logits, products[kLastGroup % 2], factors);
  }

  __device__ static uint4 widen(std::uint32_t first_key, std::uint32_t second_key) {
    const uint2 first = gpu::widen_e4m3(first_key);
    const uint2 second = gpu::widen_e4m3(second_key);
    return {first.x, second.x, first.y, second.y};
  }

  // What a group's product is multiplied by.
  struct Factors {
    float of_keys[2];
    float of_queries[Shared::kColumns];
  };

  __device__ Factors factors_of(int group) const {
    Factors factors{{tiles().keys.scale(rows_.held(), group), tiles().keys.scale(rows_.held() + 8, group)}};
    storage_.query_units[group].load(factors.of_queries);
    return factors;
  }

  __device__ static void add(Values& logits, Values& product, const Factors& factors) {
    take_results(product);
#pragma unroll
    for (int i = 0; i < Shared::kValues; ++i)
      logits[i] =
          fmaf(product[i] * factors.of_queries[Shared::column_of(i)], factors.of_keys[Shared::row_of(i)], logits[i]);
  }

  Shared& storage_;
  const QueryParams& params_;
  WarpRows rows_;
  typename Shared::Cursor cursor_;
};

}  // namespace kvsieve::hopper::narrow

// A warpgroup that loads half of each tile's latent values, and sums them by their weights. It refills a half as soon
// as it has read it. The second one loads the rope values too.
#pragma once

#include <cstdint>

#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/hopper/key_runs.cuh"
#include "attention/hopper/storage.cuh"
#include "attention/hopper/warp_rows.cuh"

namespace kvsieve::hopper {

template <class Half>
class Summer {
 public:
  __device__ Summer(AttentionStorage& storage, const gpu::AttentionLaunch& params, const KeyRuns& runs, int half)
      : storage_(storage), params_(params), runs_(runs), half_(half) {}

  // It writes an item's results while the next one's queries load.
  __device__ void run() {
    if (half_ == 1 && params_.scratch.num_partials != nullptr) prefetch_any_tile();
    bool has_item = storage_.begin_item(0);
#pragma unroll 1
    for (int turn = 0; has_item; turn ^= 1) {
      const gpu::WorkItem& item = storage_.items[turn];
      float sums[kValues / 2];
      sum(sums, item);
      AttentionStorage::take_over(half_);
      const float2 scales = storage_.scales[WarpRows::quad()];
      has_item = storage_.begin_item(turn ^ 1);
      write(sums, scales, item);
    }
  }

 private:
  using Warp = gpu::Warp;
  using Tile = AttentionStorage::Tile;
  static constexpr int kValues = kLatentDim / 2;
  static constexpr int kPanels = gpu::kLatentPanels / 2;
  static constexpr int kStages = AttentionStorage::kStages;
  static constexpr int kTileKeys = AttentionStorage::kTileKeys;
  static_assert(WarpRows::kCount == KeyRuns::kKeys);

  // Where a warp's keys come from.
  struct Source {
    const std::uint16_t* looked_up;
    KeyRuns::Start run;
  };

  __device__ AttentionStorage::Stage& stage() const { return storage_.stages[cursor_.index()]; }
  __device__ Tile& tile() const { return storage_.tiles[cursor_.index()]; }

  __device__ void sum(float (&sums)[kValues / 2], const gpu::WorkItem& item) {
    const int first_key = Warp::from_lane(item.first_key, 0);
    const int end_key = Warp::from_lane(item.end_key, 0);
    gpu::KeyPlace next(params_, item, first_key + rows_.looked_up());
    const auto take_source = [&](int position) {
      const std::uint16_t* vector = next.vector(params_, WarpRows::looked_up_part(params_.keys));
      const Source source{vector, runs_.find(params_, next, vector != nullptr)};
      next = gpu::KeyPlace(params_, item, position + kTileKeys + rows_.looked_up());
      return source;
    };

    cursor_.rewind();
#pragma unroll 1
    for (int i = 0; i < kStages && (i == 0 || first_key + i * kTileKeys < end_key); ++i, cursor_.advance()) {
      const Source source = take_source(first_key + i * kTileKeys);
      if (i == kStages - 1) AttentionStorage::take_over(half_);
      start_loading(source, item);
      __syncwarp();
    }
#pragma unroll
    for (float& value : sums) value = 0.0F;

    cursor_.rewind();
    const bool takes_turns = half_ == 1 || !is_read_once(item);  // waiting holds up the loads
    int position = first_key;
#pragma unroll 1
    do {
      const bool is_last = position + kTileKeys >= end_key;
      const bool refills = position + kStages * kTileKeys < end_key;
      stage().weighed.wait(cursor_.phase());
      if (position > first_key) gpu::rescale(sums, stage().factors[WarpRows::quad()]);
      if (takes_turns && !is_last) stage().summers_turn.wait(cursor_.phase());
      start_adding(sums);
      Source source{};
      if (refills) source = take_source(position + kStages * kTileKeys);
      finish_product(sums);
      if (refills) {
        wait_for_readers();
        start_loading(source, item);
      }
      __syncwarp();
      cursor_.end_phase();
      cursor_.advance();
      position += kTileKeys;
    } while (position < end_key);
  }

  // Whether no other item reads this one's keys, so that memory binds.
  __device__ bool is_read_once(const gpu::WorkItem& item) const {
    return item.request.num_rows * params_.num_heads <= AttentionStorage::kTileQueries;
  }

  // The second summer's loads overwrite the weights, which both read.
  __device__ void wait_for_readers() const {
    const int second = AttentionStorage::kSecondHalfBarriers + cursor_.index();
    if (half_ == 1) return ptx::named_barrier_at<2 * kWarpgroupThreads>(second);
    ptx::named_arrive_at<2 * kWarpgroupThreads>(second);
    ptx::named_barrier<AttentionStorage::kFirstHalfBarrier, kWarpgroupThreads>();
  }

  // Memory would be idle while the blocks divide the work. So each fetches a tile from the front of the list or of a
  // line of the table, which some item very likely needs.
  __device__ void prefetch_any_tile() const {
    const bool is_listed = params_.kv_indptr.data != nullptr;
    if (params_.table_rows.data != nullptr || params_.num_requests == 0) return;
    const unsigned lines = is_listed ? 1 : params_.num_requests;
    const gpu::WorkItem line{.request = {.first_page = blockIdx.x % lines * params_.table_line_stride},
                             .end_key = params_.max_length()};
    const gpu::KeyPlace place(params_, line, static_cast<int>(blockIdx.x / lines) * kTileKeys + rows_.looked_up());
    const std::uint16_t* vector = place.vector(params_, WarpRows::looked_up_part(params_.keys));
    if (vector != nullptr) ptx::prefetch_to_l2(vector, 2 * (Warp::lane() < WarpRows::kCount ? kLatentDim : kRopeDim));
    __syncwarp();
  }

  __device__ void start_adding(float (&sums)[kValues / 2]) const {
    const SharedOperand weights(tile().panels[gpu::kLatentPanels]);
    const SharedOperand values(tile().panels[half_ * kPanels]);
    begin_steps();
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i)
      wgmma_transposed_step(sums, weights.step(i), values.transposed_step(i, Tile::kPanelBytes), Half{});
    commit_steps();
  }

  __device__ void start_loading(const Source& source, const gpu::WorkItem& item) const {
    const unsigned seen = __ballot_sync(Warp::kAll, source.looked_up != nullptr);
    ptx::MemoryBarrier& landed = stage().landed[half_];
    if (!source.run.exists()) rows_.start_loading<kPanels>(tile(), half_ * kPanels, half_ == 1, source.looked_up);
    landed.arrive_after_copies();
    if (!ptx::elect_one()) return;

    if (half_ == 1) stage().seen[rows_.first() / WarpRows::kCount] = static_cast<std::uint16_t>(seen);
    landed.arrive_expecting(source.run.exists() ? (kPanels + half_) * KeyRuns::kBoxBytes : 0);
    if (!source.run.exists()) return;
    const std::uint64_t policy = is_read_once(item) ? ptx::evict_first_policy() : ptx::evict_normal_policy();
    const auto copy = [&](int panel, const CUtensorMap& map, int first_panel) {
      ptx::tensor_copy_3d(tile().panels[panel] + rows_.first() * 128, &map, (panel - first_panel) * 128, source.run.y,
                          source.run.z, landed, policy);
    };
#pragma unroll
    for (int i = 0; i < kPanels; ++i) copy(half_ * kPanels + i, runs_.latent, 0);
    if (half_ == 1) copy(gpu::kLatentPanels, runs_.rope, gpu::kLatentPanels);
  }

  // Results pass through the warp's own part of a stage, so that it writes whole lines.
  __device__ void write(const float (&sums)[kValues / 2], float2 scales, const gpu::WorkItem& item) const {
    if (rows_.first() >= Warp::from_lane(item.num_queries, 0)) return;
    if (Warp::from_lane(item.num_pieces, 0) > 1)
      return write_partial_values(params_, item, rows_.first(), half_ * kValues, sums, scales);

    auto& own_half = *reinterpret_cast<AttentionStorage::Tile*>(storage_.tiles[0].panels[half_ * kPanels]);
#pragma unroll
    for (int i = 0; i < kValues / 16; ++i)
      ptx::store_matrices(own_half.square(rows_.first(), i), gpu::pack_square<Half>(sums + 8 * i, scales));
    __syncwarp();
    std::uint16_t* own = query_vector(params_, params_.out, item, rows_.looked_up());
#pragma unroll 2
    for (int first = 0; first < WarpRows::kCount; first += 4) {
      const int row = first + Warp::lane() / 8;
      std::uint16_t* out = gpu::pointer_from_lane(own, row);
      uint4 chunks[kPanels];
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        chunks[i] = *reinterpret_cast<const uint4*>(own_half.chunk(i, rows_.first() + row));
      if (out == nullptr) continue;
      __builtin_assume(__isGlobal(out));
#pragma unroll
      for (int i = 0; i < kPanels; ++i)
        reinterpret_cast<uint4*>(out + half_ * kValues + i * gpu::kPanelValues)[Warp::lane() % 8] = chunks[i];
    }
  }

  AttentionStorage& storage_;
  const gpu::AttentionLaunch& params_;
  const KeyRuns& runs_;
  int half_;
  WarpRows rows_;
  StageCursor cursor_;
};

}  // namespace kvsieve::hopper

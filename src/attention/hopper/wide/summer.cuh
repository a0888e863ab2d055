// A warpgroup that loads half of each tile's latent values, and sums them by their weights. It refills a half as soon
// as it has read it. The second one loads the rope values too.
#pragma once

#include <cstdint>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/hopper/key_feed.cuh"
#include "attention/hopper/warp_rows.cuh"
#include "attention/hopper/wide/packed_half.cuh"
#include "attention/hopper/wide/storage.cuh"

namespace kvsieve::hopper::wide {

template <class Half, class Format, class Launch>
class Summer {
 public:
  __device__ Summer(Storage& storage, const Launch& params, const KeyRuns& runs, int half)
      : storage_(storage), params_(params), runs_(runs), half_(half) {}

  // It writes an item's results while the next one's queries load.
  __device__ void run() {
    bool has_item = storage_.begin_item(0);
#pragma unroll 1
    for (int turn = 0; has_item; turn ^= 1) {
      const gpu::WorkItem& item = storage_.items[turn];
      float sums[kValues / 2];
      sum(sums, item);
      Storage::take_over(half_);
      const float2 scales = storage_.scales[WarpRows::quad()];
      has_item = storage_.begin_item(turn ^ 1);
      write(sums, scales, item);
    }
  }

 private:
  static constexpr bool kIsFp8 = Format::kIsPacked;
  static constexpr bool kMayBeLong = gpu::kIsDense<Launch>;  // the route sends no long list of slots here
  static constexpr int kValues = kLatentDim / 2;
  static constexpr int kPanels = kLatentPanels / 2;
  static constexpr int kStages = Storage::kStages;
  static constexpr int kTileKeys = Storage::kTileKeys;

  __device__ Storage::Stage& stage() const { return storage_.stages[cursor_.index()]; }
  __device__ Tile& tile() const { return storage_.tiles[cursor_.index()]; }

  __device__ void sum(float (&sums)[kValues / 2], const gpu::WorkItem& item) {
    const int first_key = Warp::from_lane(item.first_key, 0);
    const int end_key = Warp::from_lane(item.end_key, 0);
    KeyFeed<Launch> feed(params_, runs_, item, rows_, first_key);

    cursor_.rewind();
#pragma unroll 1
    for (int i = 0; i < kStages && (i == 0 || first_key + i * kTileKeys < end_key); ++i, cursor_.advance()) {
      const KeyRows source = feed.take(first_key + i * kTileKeys);
      if (i == kStages - 1) Storage::take_over(half_);
      start_loading(source, item);
      __syncwarp();
    }
    if constexpr (kIsFp8) unpack_first_tiles(end_key - first_key);
#pragma unroll
    for (float& value : sums) value = 0.0F;

    cursor_.rewind();
    // Waiting holds up the loads, and the unpacking.
    const bool takes_turns = !kIsFp8 && (half_ == 1 || !is_read_once(item));
    gpu::EarlierRowSums<kValues / 2> earlier;
    int position = first_key;
#pragma unroll 1
    do {
      const bool is_last = position + kTileKeys >= end_key;
      const bool refills = position + kStages * kTileKeys < end_key;
      stage().weighed.wait(cursor_.phase());
      if (position > first_key) {
        const gpu::Progress progress(kMayBeLong ? position - first_key : 0);
        const float2 factors = stage().factors[WarpRows::quad()];
        earlier.advance(progress, sums);
        earlier.rescale_rows(progress, factors);
        gpu::rescale(sums, factors);
      }
      if (takes_turns && !is_last) stage().summers_turn.wait(cursor_.phase());
      start_adding(sums);
      KeyRows source{};
      if (refills) source = feed.take(position + kStages * kTileKeys);
      finish_product(sums);
      if (refills) {
        wait_for_readers();
        start_loading(source, item);
      }
      __syncwarp();
      if constexpr (kIsFp8) {
        if (!refills) ptx::commit_copies();
        if (position + (kStages - 1) * kTileKeys < end_key) unpack<1>(cursor_.previous());
      }
      cursor_.end_phase();
      cursor_.advance();
      position += kTileKeys;
    } while (position < end_key);
    if (kMayBeLong && gpu::Progress(end_key - 1 - first_key).is_long()) earlier.add_to(sums);
  }

  // The second summer's loads overwrite the weights, which both read.
  __device__ void wait_for_readers() const {
    const int second = Storage::kSecondHalfBarriers + cursor_.index();
    if (half_ == 1) return ptx::named_barrier_at<2 * kWarpgroupThreads>(second);
    ptx::named_arrive_at<2 * kWarpgroupThreads>(second);
    ptx::named_barrier<Storage::kFirstHalfBarrier, kWarpgroupThreads>();
  }

  __device__ void start_adding(float (&sums)[kValues / 2]) const {
    const SharedOperand weights(tile().panels[kLatentPanels]);
    const SharedOperand values(tile().panels[half_ * kPanels]);
    begin_steps();
#pragma unroll
    for (int i = 0; i < kProductSteps; ++i)
      wgmma_transposed_step(sums, weights.step(i), values.transposed_step(i, Tile::kPanelBytes), Half{});
    commit_steps();
  }

  __device__ bool is_read_once(const gpu::WorkItem& item) const {
    return gpu::is_read_once<Storage::kTileQueries>(params_, item);
  }

  __device__ void start_loading(const KeyRows& source, const gpu::WorkItem& item) const {
    if constexpr (kIsFp8) {
      const unsigned seen = __ballot_sync(Warp::kAll, source.looked_up != nullptr);
      PackedHalf<Format>(tile(), half_, rows_).start_loading(source.looked_up);
      if (half_ == 1 && ptx::elect_one()) stage().seen.set(rows_, seen);
    } else {
      source.start_loading<kPanels>(
          tile(), rows_, half_ * kPanels, half_ == 1, runs_, [&] { return is_read_once(item); }, stage().landed[half_],
          stage().seen);
    }
  }

  // The copies for a tile are one group, and kLater groups have been started since.
  template <int kLater>
  __device__ void unpack(int index) const {
    ptx::wait_copies<kLater>();
    __syncwarp();
    PackedHalf<Format>(storage_.tiles[index], half_, rows_).unpack();
    __syncwarp();
    ptx::MemoryBarrier& landed = storage_.stages[index].landed[half_];
    if (ptx::kForSanitizer) landed.arrive();  // for the reason that WarpBarrier gives
    if (ptx::elect_one()) landed.arrive(ptx::kForSanitizer ? 1 : KeyRows::kArrivals / kWarpgroupWarps);
  }

  // The loop unpacks each later one, a turn after it has asked for it.
  __device__ void unpack_first_tiles(int num_keys) const {
    static_assert(kStages == 3);
    if (num_keys <= kTileKeys) ptx::commit_copies();
    if (num_keys <= 2 * kTileKeys) ptx::commit_copies();
#pragma unroll 1
    for (int i = 0; i < (num_keys > kTileKeys ? 2 : 1); ++i) {
      if (i == 1) ptx::commit_copies();
      unpack<2>(i);
    }
  }

  // Results pass through the warp's own part of a stage, so that it writes whole lines.
  __device__ void write(const float (&sums)[kValues / 2], float2 scales, const gpu::WorkItem& item) const {
    if (rows_.first() >= Warp::from_lane(item.num_queries, 0)) return;
    if (Warp::from_lane(item.num_pieces, 0) > 1) return write_partial(sums, scales, item);

    auto& own_half = *reinterpret_cast<Tile*>(storage_.tiles[0].panels[half_ * kPanels]);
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
        reinterpret_cast<uint4*>(out + half_ * kValues + i * kPanelValues)[Warp::lane() % 8] = chunks[i];
    }
  }

  __device__ void write_partial(const float (&sums)[kValues / 2], float2 scales, const gpu::WorkItem& item) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = rows_.held() + 8 * row;
      if (index >= item.num_queries) break;
      auto* target = reinterpret_cast<float4*>(partial_values(params_.scratch, item, index) + half_ * kValues);
      const float scale = row == 0 ? scales.x : scales.y;
#pragma unroll
      for (int i = 0; i < kValues / 2; i += 8) {
        const float* own = sums + i + 2 * row;
        target[i / 2 + Warp::lane() % 4] = {own[0] * scale, own[1] * scale, own[4] * scale, own[5] * scale};
      }
    }
  }

  Storage& storage_;
  const Launch& params_;
  const KeyRuns& runs_;
  int half_;
  WarpRows rows_;
  StageCursor cursor_;
};

}  // namespace kvsieve::hopper::wide

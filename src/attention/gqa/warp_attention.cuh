// One warp's attention of up to 16 queries over its own tiles of 16 keys. It waits for no other warp.
//
// The tiles pass through a ring. A tile's keys are replaced as soon as they are multiplied, and its values as soon as
// they are summed. FP8 is widened to float16 in registers, which is exact.
#pragma once

#include <cstdint>
#include <type_traits>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/gpu/token_rows.cuh"
#include "attention/gqa/params.h"
#include "attention/gqa/route.h"
#include "attention/portable/squares.cuh"

namespace kvsieve::portable {

template <class Half, int kDim, bool kIsFp8>
class WarpAttention {
  using Warp = gpu::Warp;
  using Operand = std::conditional_t<kIsFp8, __half, Half>;

  // What TokenRows asks of a format.
  struct Vector {
    static constexpr int kValueBytes = kIsFp8 ? kDim : 2 * kDim;
    static constexpr int kRestBytes = 0;
    static constexpr int kPlainByte = 0;
  };

 public:
  static constexpr int kKeys = gpu::kGqaTile.keys;
  static constexpr int kSteps = kDim / 16;
  using Tile = gpu::TokenRows<Vector, kKeys>;

  struct Tiles {
    Tile keys;
    Tile values;
  };

  float sums[8 * kSteps] = {};  // a Square for each step

  __device__ WarpAttention(Tiles* ring, int stages, const GqaParams& params, int key_head)
      : ring_(ring), stages_(stages), params_(params), key_head_(key_head) {}

  // Over the tiles at `position` and every `stride` further on, up to the item's end.
  template <class Launch>
  __device__ void run(const Launch& launch, const gpu::WorkItem& item, const RowPicks& picks, int position,
                      int stride) {
    const auto look_up = [&](int first) {
      const int own = first + Warp::lane() % kKeys;
      return own < item.end_key ? params_.find(picks, own) : KeyEntry{};
    };
    KeyEntry entries[kMaxStages];
#pragma unroll
    for (int i = 0; i < kMaxStages; ++i) entries[i] = i < stages_ ? look_up(position + i * stride) : KeyEntry{};
    std::uint64_t seen_in_ring = 0;  // the oldest tile's bits are the lowest
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      const Sources first = sources(entries[0]);
      start_loading(ring_[stage].keys, first, 0);
      start_loading(ring_[stage].values, first, kKeys);
      seen_in_ring |= std::uint64_t{first.seen} << kKeys * stage;
#pragma unroll
      for (int i = 1; i < kMaxStages; ++i) entries[i - 1] = entries[i];
    }
    KeyEntry entry = look_up(position + stages_ * stride);
    load_queries(launch, item);

    gpu::EarlierRowSums<8 * kSteps> earlier;
    typename gpu::OnlineSoftmax<Operand>::Earlier earlier_weights;
    int keys_before = 0;
    int stage = 0;
#pragma unroll 1
    for (; position < item.end_key; position += stride, keys_before += kKeys) {
      const gpu::Progress progress(keys_before);
      earlier.advance(progress, sums);
      softmax_.advance(earlier_weights, progress);
      Tiles& tiles = ring_[stage];
      stage = stage + 1 < stages_ ? stage + 1 : 0;
      const unsigned seen = seen_in_ring & gpu::low_bits<unsigned>(kKeys);
      wait_for_oldest();
      Square logits = {};
      if (seen != 0) multiply(logits, tiles.keys);
      const Sources next = sources(entry);
      start_loading(tiles.keys, next, 0);
      seen_in_ring = seen_in_ring >> kKeys | std::uint64_t{next.seen} << kKeys * (stages_ - 1);
      entry = look_up(position + (stages_ + 1) * stride);
      wait_for_oldest();
      if (seen != 0) {
        for (const int row : {0, 1}) gpu::mask_logits(logits, row, seen);
        const float2 factors = softmax_.weigh(logits, params_.scale_log2, earlier_weights, progress);
        gpu::rescale(sums, factors);
        earlier.rescale_rows(progress, factors);
        add(gpu::pack_square<Operand>(logits), tiles.values);
      }
      start_loading(tiles.values, next, kKeys);
    }
    if (gpu::Progress(keys_before - 1).is_long()) {
      earlier.add_to(sums);
      softmax_.take_back(earlier_weights);
    }
    __syncwarp();  // the tiles are read, and no copy is left
  }

  // Of the lane's first or second row.
  __device__ gpu::SoftmaxTotal total(int row) const { return softmax_.total(row); }

 private:
  static constexpr int kMaxStages = gpu::max_gqa_stages(Vector::kValueBytes);
  static_assert(kMaxStages * kKeys <= 64 && sizeof(Tiles) == gpu::gqa_stage_bytes(Vector::kValueBytes));

  // The first 16 lanes each have a key's address, and the others its value's. Those of an unseen key are null.
  struct Sources {
    const std::uint8_t* own;
    unsigned seen;
  };

  __device__ Sources sources(KeyEntry entry) const {
    const PageAndOffset place = params_.resolved(entry);
    const std::uint8_t* const key = params_.keys.at(place.page, place.offset, key_head_);
    const std::uint8_t* const value = params_.values.at(place.page, place.offset, key_head_);
    return {place.page < 0 ? nullptr : (Warp::lane() < kKeys ? key : value),
            __ballot_sync(Warp::kAll, place.page >= 0) & gpu::low_bits<unsigned>(kKeys)};
  }

  // Eight lanes take a vector. An unseen one is all zeros, unless the tile has no other.
  __device__ static void start_loading(Tile& tile, const Sources& sources, int first_lane) {
    __syncwarp();  // the tile is read
    if (sources.seen != 0) {
      const int byte = Warp::lane() % 8 * 16;
#pragma unroll
      for (int first = 0; first < kKeys; first += 4) {
        const int key = first + Warp::lane() / 8;
        const std::uint8_t* const source = gpu::pointer_from_lane(sources.own, first_lane + key);
#pragma unroll
        for (int i = 0; i < Vector::kValueBytes; i += 128)
          ptx::copy_async_or_zero(tile.rows[key] + byte + i, source + byte + i, source != nullptr);
      }
    }
    ptx::commit_copies();
  }

  // Of the keys and values that are on their way.
  __device__ void wait_for_oldest() const {
    if (kMaxStages >= 4 && stages_ == 4) {
      ptx::wait_copies<7>();
    } else if (kMaxStages >= 3 && stages_ == 3) {
      ptx::wait_copies<5>();
    } else if (kMaxStages >= 2 && stages_ == 2) {
      ptx::wait_copies<3>();
    } else {
      ptx::wait_copies<1>();
    }
    __syncwarp();
  }

  // A lane gets four neighbouring values of an FP8 key, so it takes the same of its queries.
  template <class Launch>
  __device__ void load_queries(const Launch& launch, const gpu::WorkItem& item) {
    const auto load = [&](int row, std::uint32_t uint4::* first, std::uint32_t uint4::* second) {
      const auto* const pairs = reinterpret_cast<const std::uint32_t*>(
          gpu::query_vector(launch, params_.queries.latent, item, Warp::lane() / 4 + 8 * row));
      const int own = Warp::lane() % 4 * (kIsFp8 ? 2 : 1);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        queries_[i].*first = pairs != nullptr ? pairs[8 * i + own] : 0;
        queries_[i].*second = pairs != nullptr ? pairs[8 * i + own + (kIsFp8 ? 1 : 4)] : 0;
      }
    };
    const auto to_half = [&](std::uint32_t uint4::* first, std::uint32_t uint4::* second) {
      gpu::QueryUnit unit;
#pragma unroll
      for (const uint4& step : queries_) {
        unit.include(step.*first);
        unit.include(step.*second);
      }
      unit.include_lane(1);
      unit.include_lane(2);
      const float chosen = unit.choose();
#pragma unroll
      for (uint4& step : queries_) {
        step.*first = unit.in_units(step.*first);
        step.*second = unit.in_units(step.*second);
      }
      return chosen;
    };
    load(0, &uint4::x, &uint4::z);
    load(1, &uint4::y, &uint4::w);
    if constexpr (kIsFp8) {
      key_scale_ = params_.keys.scale(key_head_);
      if constexpr (gpu::kIsBfloat<Half>) units_ = {to_half(&uint4::x, &uint4::z), to_half(&uint4::y, &uint4::w)};
    }
  }

  // In two chains, which halves the wait for the last product.
  __device__ void multiply(Square& logits, const Tile& keys) const {
    Square odd = {};
#pragma unroll
    for (int i = 0; i < kSteps; i += 2) {
      const uint4 first = keys.square(kIsFp8 ? 16 * i : 32 * i);
      if constexpr (kIsFp8) {
        add_product<__half>(logits, queries_[i], gpu::widen_e4m3(first.x), gpu::widen_e4m3(first.y));
        add_product<__half>(odd, queries_[i + 1], gpu::widen_e4m3(first.z), gpu::widen_e4m3(first.w));
      } else {
        const uint4 second = keys.square(32 * i + 32);
        add_product<Half>(logits, queries_[i], {first.x, first.z}, {first.y, first.w});
        add_product<Half>(odd, queries_[i + 1], {second.x, second.z}, {second.y, second.w});
      }
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      logits[i] += odd[i];
      if constexpr (kIsFp8) logits[i] = logits[i] * (i / 2 % 2 == 0 ? units_.x : units_.y) * key_scale_;
    }
  }

  __device__ void add(uint4 weights, const Tile& tile) {
#pragma unroll
    for (int i = 0; i < kSteps; i += kIsFp8 ? 2 : 1) {
      const uint4 values = tile.template square<true>(kIsFp8 ? 16 * i : 32 * i);
      if constexpr (kIsFp8) {
        add_bytes(sums + 8 * i, weights, values.x, values.y);
        add_bytes(sums + 8 * i + 8, weights, values.z, values.w);
      } else {
        add_product<Half>(sums + 8 * i, weights, {values.x, values.y}, {values.z, values.w});
      }
    }
  }

  Tiles* ring_;
  int stages_;
  const GqaParams& params_;
  int key_head_;
  uint4 queries_[kSteps];
  float2 units_{1.0F, 1.0F};  // of the lane's queries
  float key_scale_ = 1.0F;
  gpu::OnlineSoftmax<Operand> softmax_;
};

}  // namespace kvsieve::portable

// One warp's attention of up to 16 queries over its own tiles of keys. It waits for no other warp.
//
// A tile's keys are replaced as soon as they are multiplied, and its values as soon as they are summed, so that one or
// both are always on their way. FP8 is widened to float16 in registers, which is exact.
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
  static constexpr int kKeys = gpu::gqa_tile(kIsFp8).keys;
  static constexpr int kSquares = kKeys / 16;
  static constexpr int kSteps = kDim / 16;
  using Tile = gpu::TokenRows<Vector, kKeys>;

  struct Tiles {
    Tile keys;
    Tile values;
  };

  float sums[8 * kSteps] = {};  // a Square for each step

  __device__ WarpAttention(Tiles& tiles, const GqaParams& params, int key_head)
      : tiles_(tiles), params_(params), key_head_(key_head) {}

  // Over the tiles at `position` and every `stride` further on, up to the item's end.
  template <class Launch>
  __device__ void run(const Launch& launch, const gpu::WorkItem& item, const RowPicks& picks, int position,
                      int stride) {
    const auto look_up = [&](int first) {
      const int own = first + Warp::lane() % kKeys;
      return own < item.end_key ? params_.find(picks, own) : KeyEntry{};
    };
    Sources next = sources(look_up(position));
    start_loading(tiles_.keys, next, false);
    start_loading(tiles_.values, next, true);
    load_queries(launch, item);

    gpu::EarlierRowSums<8 * kSteps> earlier;
    typename gpu::OnlineSoftmax<Operand>::Earlier earlier_weights;
    int keys_before = 0;
#pragma unroll 1
    for (; position < item.end_key; position += stride, keys_before += kKeys) {
      const gpu::Progress progress(keys_before);
      earlier.advance(progress, sums);
      softmax_.advance(earlier_weights, progress);
      const unsigned seen = next.seen;
      const KeyEntry entry = look_up(position + stride);
      wait_for_older();
      Logits logits = {};
      if (seen != 0) multiply(logits);
      next = sources(entry);
      start_loading(tiles_.keys, next, false);
      wait_for_older();
      if (seen != 0) {
        if (seen != kAllKeys) {
          for (const int row : {0, 1}) gpu::mask_logits(logits, row, seen);
        }
        const float2 factors = softmax_.weigh(logits, params_.scale_log2, earlier_weights, progress);
        gpu::rescale(sums, factors);
        earlier.rescale_rows(progress, factors);
#pragma unroll
        for (int i = 0; i < kSquares; ++i) add(gpu::pack_square<Operand>(logits + 8 * i), 16 * i);
      }
      start_loading(tiles_.values, next, true);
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
  using Logits = float[8 * kSquares];

  static constexpr unsigned kAllKeys = ~0U >> (Warp::kThreads - kKeys);

  // A lane has the place of one of the tile's keys.
  struct Sources {
    PageAndOffset own;
    unsigned seen;
  };

  __device__ Sources sources(KeyEntry entry) const {
    const PageAndOffset place = params_.resolved(entry);
    return {place, __ballot_sync(Warp::kAll, place.page >= 0) & kAllKeys};
  }

  // Eight lanes take a vector. An unseen one is all zeros, unless the tile has no other.
  __device__ void start_loading(Tile& tile, const Sources& sources, bool is_value) const {
    __syncwarp();  // the tile is read
    if (sources.seen != 0) {
      const std::uint8_t* const own =
          (is_value ? params_.values : params_.keys).at(sources.own.page, sources.own.offset, key_head_);
      const unsigned seen = sources.seen >> Warp::lane() / 8;
      const int byte = Warp::lane() % 8 * 16;
#pragma unroll
      for (int first = 0; first < kKeys; first += 4) {
        const int key = first + Warp::lane() / 8;
        const std::uint8_t* const source = gpu::pointer_from_lane(own, key);
#pragma unroll
        for (int i = 0; i < Vector::kValueBytes; i += 128)
          ptx::copy_async_or_zero(tile.rows[key] + byte + i, source + byte + i, (seen >> first & 1U) != 0);
      }
    }
    ptx::commit_copies();
  }

  // Of the two tiles that are on their way.
  __device__ static void wait_for_older() {
    ptx::wait_copies<1>();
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

  // In two chains, which halves the wait for the last product: each square of FP8 keys, or the even and odd steps.
  __device__ void multiply(Logits& logits) const {
    if constexpr (kIsFp8) {
#pragma unroll
      for (int i = 0; i < kSteps * kSquares; i += 2) {
        const int step = i / (2 * kSquares) * 2;
        const int square = i / 2 % kSquares;
        const uint4 bytes = tiles_.keys.square(16 * step, 16 * square);
        add_product<__half>(logits + 8 * square, queries_[step], gpu::widen_e4m3(bytes.x), gpu::widen_e4m3(bytes.y));
        add_product<__half>(logits + 8 * square, queries_[step + 1], gpu::widen_e4m3(bytes.z),
                            gpu::widen_e4m3(bytes.w));
      }
#pragma unroll
      for (int i = 0; i < 8 * kSquares; ++i)
        logits[i] = logits[i] * (i / 2 % 2 == 0 ? units_.x : units_.y) * key_scale_;
    } else {
      Square odd = {};
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        const uint4 keys = tiles_.keys.square(32 * i);
        add_product<Half>(i % 2 == 0 ? logits : odd, queries_[i], {keys.x, keys.z}, {keys.y, keys.w});
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) logits[i] += odd[i];
    }
  }

  __device__ void add(uint4 weights, int first_key) {
#pragma unroll
    for (int i = 0; i < kSteps; i += kIsFp8 ? 2 : 1) {
      const uint4 values = tiles_.values.template square<true>(kIsFp8 ? 16 * i : 32 * i, first_key);
      if constexpr (kIsFp8) {
        add_bytes(sums + 8 * i, weights, values.x, values.y);
        add_bytes(sums + 8 * i + 8, weights, values.z, values.w);
      } else {
        add_product<Half>(sums + 8 * i, weights, {values.x, values.y}, {values.z, values.w});
      }
    }
  }

  Tiles& tiles_;
  const GqaParams& params_;
  int key_head_;
  uint4 queries_[kSteps];
  float2 units_{1.0F, 1.0F};  // of the lane's queries
  float key_scale_ = 1.0F;
  gpu::OnlineSoftmax<Operand> softmax_;
};

}  // namespace kvsieve::portable

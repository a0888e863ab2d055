// A warp's quarter of the values of 16 queries, of their keys and of their results. A quarter is one or two segments
// of up to 64 values, and 16 of the rope values.
//
// FP8 values are widened to float16 in registers, which is exact. Their scales go onto the logits and the weights, so
// no key is ever rounded.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstdint>
#include <type_traits>

#include "attention/gpu/earlier_sums.cuh"
#include "attention/gpu/halves.cuh"
#include "attention/gpu/results.cuh"
#include "attention/gpu/softmax.cuh"
#include "attention/portable/squares.cuh"
#include "attention/portable/storage.cuh"

namespace kvsieve::portable {

// Weights times scales may have any size, and float16 has few. So they are counted in a unit for each row, which
// follows the largest so far.
class WeightUnit {
 public:
  // Takes the softmax's factors. Returns what turns the weights into units, after it has called rescale(factors) for
  // the sums if need be.
  template <class Rescale>
  __device__ float2 fit(const Square& weights, float2 factors, Rescale rescale) {
    constexpr float kMost = 0x1p15F;
    constexpr float kRoomy = 0x1p8F;
    const auto top = [&](int i) {
      return fmaxf(fmaxf(fabsf(weights[i]), fabsf(weights[i + 1])),
                   fmaxf(fabsf(weights[i + 4]), fabsf(weights[i + 5])));
    };
    const float2 tops{top(0), top(2)};
    unit_ = {fmaxf(unit_.x * factors.x, FLT_MIN), fmaxf(unit_.y * factors.y, FLT_MIN)};
    if (__any_sync(Warp::kAll, tops.x > kMost * unit_.x || tops.y > kMost * unit_.y)) {
      const float2 old = unit_;
      // A row that still fits keeps its unit and its sums, so that its bits do not depend on the warp's other rows.
      const float2 largest{gpu::row_max(tops.x), gpu::row_max(tops.y)};
      unit_ = {largest.x > kMost * old.x ? largest.x / kRoomy : old.x,
               largest.y > kMost * old.y ? largest.y / kRoomy : old.y};
      rescale(float2{unit_.x == old.x ? 1.0F : old.x * ptx::reciprocal(unit_.x),
                     unit_.y == old.y ? 1.0F : old.y * ptx::reciprocal(unit_.y)});
    }
    return {ptx::reciprocal(unit_.x), ptx::reciprocal(unit_.y)};
  }

  __device__ float2 unit() const { return unit_; }

 private:
  float2 unit_{FLT_MIN, FLT_MIN};
};

template <class Half, class Format>
class Quarter {
  using Keys = Tile<Format>;
  using QueryTile = Tile<QueryOf<Format>>;
  static constexpr int kValues = Format::kLatentValues / kSquadWarps;
  static constexpr int kSegments = ceil_div(kValues, 64);
  static constexpr int kSegmentValues = kValues / kSegments;
  static constexpr int kSteps = kSegmentValues / 16;
  static constexpr int kScaleBlocks = ceil_div(kValues, Format::kValuesPerScale);
  static constexpr int kWarpsPerScale = ceil_div(Format::kValuesPerScale, kValues);
  static constexpr int kPlainWarps = 64 / kSegmentValues;  // that share a token's last 64 values
  static constexpr int kSumsPerScale = kSegments * kSteps * 8 / kScaleBlocks;

 public:
  using Earlier = gpu::EarlierRowSums<kSumsPerScale>[kScaleBlocks];

  __device__ Quarter(int index, bool has_rope) : index_(index), has_rope_(has_rope) {}

  __device__ void take_queries(const QueryTile& tile) {
    for_segments([&](int segment, auto is_fp8) {
      const int first_byte = 2 * first_value(segment);
#pragma unroll
      for (int i = 0; i < kSteps; ++i) {
        queries_[segment][i] = is_fp8 ? fours_of(tile, first_byte + 32 * i) : tile.square(first_byte + 32 * i);
      }
    });
    if (Format::kHasRope) rope_query_ = tile.square(QueryTile::kValueBytes + 32 * index_);
    if (Format::kIsPacked) queries_to_half();
  }

  // This quarter's part of the logits.
  __device__ void multiply(Square& logits, const Keys& tile) {
    if (Format::kIsPacked) load_scales(tile);
    Square parts[2] = {};  // by segment
    for_segments([&](int segment, auto is_fp8) {
#pragma unroll
      for (int i = 0; i < kSteps; i += is_fp8 ? 2 : 1) {
        const uint4 keys = tile.square(first_byte(segment) + (is_fp8 ? 16 : 32) * i);
        if constexpr (is_fp8) {
          add_product<__half>(parts[segment], queries_[segment][i], gpu::widen_e4m3(keys.x), gpu::widen_e4m3(keys.y));
          add_product<__half>(parts[segment], queries_[segment][i + 1], gpu::widen_e4m3(keys.z),
                              gpu::widen_e4m3(keys.w));
        } else {
          add_product<Half>(parts[segment], queries_[segment][i], {keys.x, keys.z}, {keys.y, keys.w});
        }
      }
    });
    Square rope = {};
    if (Format::kHasRope && (Format::kIsPacked || has_rope_)) {
      const uint4 keys = tile.square(Keys::kPlainByte + 32 * index_);
      add_product<Half>(Format::kIsPacked ? rope : parts[0], rope_query_, {keys.x, keys.z}, {keys.y, keys.w});
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const auto scaled = [&](float part, int block, float rest) {
        return fmaf(part * of_row(query_units_[block], i), key_scale(block, i), rest);
      };
      if constexpr (kScaleBlocks == 2) {
        logits[i] = scaled(parts[0][i], 0, scaled(parts[1][i], 1, rope[i]));
      } else {
        logits[i] = Format::kIsPacked ? scaled(parts[0][i] + parts[1][i], 0, rope[i]) : parts[0][i] + parts[1][i];
      }
    }
  }

  // Those of the tile last multiplied.
  __device__ void make_scales_finite() {
#pragma unroll
    for (int i = 0; i < 4 * kScaleBlocks && Format::kIsPacked; ++i)
      key_scales_[i / 4][i % 4] = gpu::finite_or_zero(key_scales_[i / 4][i % 4]);
  }

  // At the start of each tile.
  __device__ void advance(Earlier& earlier, gpu::Progress progress) {
#pragma unroll
    for (int block = 0; block < kScaleBlocks; ++block) earlier[block].advance(progress, sums_[block]);
  }

  // At the end of a long item.
  __device__ void take_back(const Earlier& earlier) {
#pragma unroll
    for (int block = 0; block < kScaleBlocks; ++block) earlier[block].add_to(sums_[block]);
  }

  // Adds the values of the tile last multiplied, by their weights.
  __device__ void add(const Square& weights, float2 factors, const Keys& tile, Earlier& earlier,
                      gpu::Progress progress) {
    const auto rescale = [&](int block, float2 by) {
      gpu::rescale(sums_[block], by);
      earlier[block].rescale_rows(progress, by);
    };
    uint4 packed[kScaleBlocks];
    if constexpr (Format::kIsPacked) {
#pragma unroll
      for (int block = 0; block < kScaleBlocks; ++block) {
        Square scaled;
#pragma unroll
        for (int i = 0; i < 8; ++i) scaled[i] = weights[i] * key_scale(block, i);
        const float2 to_units = weight_units_[block].fit(scaled, factors, [&](float2 by) { rescale(block, by); });
        packed[block] =
            is_plain(block) ? gpu::pack_square<Half>(scaled, to_units) : gpu::pack_square<__half>(scaled, to_units);
      }
    } else {
      rescale(0, factors);
      packed[0] = gpu::pack_square<Half>(weights);
    }

    for_segments([&](int segment, auto is_fp8) {
      const uint4 own = packed[segment % kScaleBlocks];
#pragma unroll
      for (int i = 0; i < kSteps; i += is_fp8 ? 2 : 1) {
        const uint4 values = tile.template square<true>(first_byte(segment) + (is_fp8 ? 16 : 32) * i);
        if constexpr (is_fp8) {
          add_bytes(sums(segment, i), own, values.x, values.y);
          add_bytes(sums(segment, i + 1), own, values.z, values.w);
        } else {
          add_product<Half>(sums(segment, i), own, {values.x, values.y}, {values.z, values.w});
        }
      }
    });
  }

  // Writes the lane's part of the sums of its first or second row.
  template <bool kIsPartial>
  __device__ void write(int row, const gpu::ResultRow& target, float scale) {
    for_segments([&](int segment, auto is_fp8) {
      const float factor =
          scale * (Format::kIsPacked ? of_row(weight_units_[segment % kScaleBlocks].unit(), 2 * row) : 1.0F);
#pragma unroll
      for (int i = 0; i < kSteps; ++i)
        write_row<Half, kIsPartial, is_fp8>(target, first_value(segment) + 16 * i, sums(segment, i), row, factor);
    });
  }

 private:
  // A packed token's last segment may be in bfloat16.
  __device__ bool is_plain(int segment) const {
    return !Format::kIsPacked ||
           (Format::kEndsPlain && segment == kSegments - 1 && index_ / kPlainWarps == kSquadWarps / kPlainWarps - 1);
  }

  // Calls visit(segment, is_fp8), with a constant for the latter.
  template <class Visit>
  __device__ void for_segments(Visit visit) const {
#pragma unroll
    for (int segment = 0; segment < kSegments; ++segment) {
      if (is_plain(segment)) {
        visit(segment, std::false_type{});
      } else {
        visit(segment, std::true_type{});
      }
    }
  }

  __device__ int first_value(int segment) const { return (index_ * kSegments + segment) * kSegmentValues; }
  __device__ int first_byte(int segment) const {
    if (kPlainWarps > 1 && is_plain(segment)) return 2 * first_value(segment) - Format::kCodes;
    return first_value(segment) * (Format::kIsPacked ? 1 : 2);
  }

  __device__ float* sums(int segment, int step) {
    return sums_[segment % kScaleBlocks] + 8 * (segment / kScaleBlocks * kSteps + step);
  }

  __device__ static float of_row(float2 pair, int i) { return i / 2 % 2 == 0 ? pair.x : pair.y; }
  __device__ float key_scale(int block, int i) const { return key_scales_[block][i / 4 * 2 + i % 2]; }

  // A lane gets four neighbouring values of an FP8 key, so it takes the same of its queries.
  __device__ static uint4 fours_of(const QueryTile& tile, int byte) {
    const auto four = [&](int row) { return reinterpret_cast<const uint2*>(tile.rows[row] + byte)[Warp::lane() % 4]; };
    const uint2 first = four(Warp::lane() / 4);
    const uint2 second = four(Warp::lane() / 4 + 8);
    return {first.x, second.x, first.y, second.y};
  }

  __device__ void queries_to_half() {
#pragma unroll
    for (int block = 0; block < kScaleBlocks; ++block) {
      query_units_[block] = {1.0F, 1.0F};
      if (is_plain(block)) continue;
      const auto to_half = [&](std::uint32_t uint4::* first, std::uint32_t uint4::* second) {
        const auto for_pairs = [&](auto visit) {
#pragma unroll
          for (int i = 0; i < kSegments * kSteps / kScaleBlocks; ++i) {
            visit(queries_[block + i / kSteps][i % kSteps].*first);
            visit(queries_[block + i / kSteps][i % kSteps].*second);
          }
        };
        gpu::QueryUnit unit;
        for_pairs([&](std::uint32_t pair) { unit.include(pair); });
        unit.include_lane(1);
        unit.include_lane(2);
        const float chosen = unit.choose();
        for_pairs([&](std::uint32_t& pair) { pair = unit.in_units(pair); });
        return chosen;
      };
      query_units_[block] = {to_half(&uint4::x, &uint4::z), to_half(&uint4::y, &uint4::w)};
    }
  }

  __device__ void load_scales(const Keys& tile) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int block = 0; block < kScaleBlocks; ++block) {
        const int key = i / 2 * 8 + Warp::lane() % 4 * 2 + i % 2;
        key_scales_[block][i] =
            is_plain(block) ? 1.0F : tile.scale(key, index_ / kWarpsPerScale * kScaleBlocks + block);
      }
    }
  }

  int index_;
  bool has_rope_;
  uint4 queries_[kSegments][kSteps];
  uint4 rope_query_;
  float sums_[kScaleBlocks][kSumsPerScale] = {};

  // For FP8.
  float2 query_units_[kScaleBlocks];
  float key_scales_[kScaleBlocks][4];  // of the lane's columns in the current tile
  WeightUnit weight_units_[kScaleBlocks];
};

}  // namespace kvsieve::portable

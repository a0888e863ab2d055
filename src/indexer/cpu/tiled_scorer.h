// The scoring loop of every SIMD level: a matrix product with heads in the lanes and a tile of keys in the registers.
//
// A level's file defines KVSIEVE_TARGET as its target attribute, includes this header, and calls make_tiled_scorer
// with a type in its anonymous namespace, so that no code for one instruction set is ever linked in for another:
//
//   Vector                      float lanes, with the compiler's vector operators
//   kKeysAtOnce                 the keys whose sums for two vectors of heads fit the registers; divides kTileKeys
//   kValuesPerWord              1 or 2, in each 32-bit word that decode() writes
//   kDecodedScale               a factor in those values
//   decode(bytes, count, words) from E4M3, exact, NaN kept; the order of the values is the level's own
//   dot(sums, query, word)      adds, in each lane, the product of that head's word and one word of a key
//   sum_lanes(vector)           in a fixed order
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>

#include "indexer/cpu/decoder.h"
#include "indexer/cpu/query.h"
#include "indexer/cpu/row_scorer.h"
#include "kvsieve/limits.h"

namespace kvsieve::cpu {

template <class Level, int kDim>
class TiledScorer final : public RowScorer {
 public:
  KVSIEVE_TARGET TiledScorer(const IndexerParams& params, int row)
      : source_(params, row),
        is_extreme_(source_.is_extreme()),
        cache_(params.cache),
        unscaled_(params.unscaled),
        line_(params.table_line(row)),
        length_(params.length(row)),
        num_vectors_(ceil_div(params.num_heads, kLanes)) {
    // Lanes past the last head get a zero query and a zero weight.
    for (int head = 0; head < num_vectors_ * kLanes; ++head) {
      alignas(64) float words[kWords] = {};
      const bool real = head < params.num_heads;
      if (real) decode_head(head, words);
      for (int word = 0; word < kWords; ++word) query_[head / kLanes][word][head % kLanes] = words[word];
      weights_[head / kLanes][head % kLanes] = real ? source_.weight(head) : 0.0F;
    }
  }

  KVSIEVE_TARGET void score(int begin, std::span<float> scores) override {
    const int count = static_cast<int>(scores.size());
    Tile tile = locate(begin);
    for (int done = 0; done < count; done += kTileKeys) {
      const Tile next = locate(begin + done + kTileKeys);
      const TileScores tile_scores = score_tile(tile, next);
      std::copy_n(tile_scores.begin(), std::min(kTileKeys, count - done), scores.begin() + done);
      tile = next;
    }
  }

 private:
  using Vector = typename Level::Vector;
  using Decoder = cpu::Decoder<Level, kDim>;

  static constexpr int kLanes = sizeof(Vector) / sizeof(float);
  static constexpr int kWords = Decoder::kWords;
  static constexpr int kMaxVectors = kMaxHeads / kLanes;
  static constexpr float kUnseenScale = -std::numeric_limits<float>::infinity();
  static constexpr float kNoScale = 1.0F;
  // As far as a preshuffled key reaches.
  alignas(64) static constexpr std::array<std::uint8_t, std::size_t{16} * kDim> kZeros{};

  using TileScores = std::array<float, round_up(kTileKeys, kLanes)>;

  // Where a tile's keys lie. An unseen key, or one past the row's end, points to kZeros and kUnseenScale.
  struct Tile {
    std::array<const std::uint8_t*, kTileKeys> values;
    std::array<const float*, kTileKeys> scales;
  };

  KVSIEVE_TARGET void decode_head(int head, float* words) const {
    if (unscaled_.is_bfloat16) return Decoder::decode_bfloat16(source_.values(head), words);
    const KeyFormat format = cache_.format;
    Decoder::decode(format, source_.values(head), kChunkBytes, source_.block_scales(head), words);
    if (const float scale = Decoder::scale_of(format); scale != 1.0F) {
      // The query undoes both its own scale and the keys'. They are powers of two, so this is exact.
      for (int word = 0; word < kWords; ++word) words[word] *= 1.0F / (scale * scale);
    }
  }

  KVSIEVE_TARGET static Vector load(const float* lanes) {
    Vector vector;
    std::memcpy(&vector, lanes, sizeof(vector));
    return vector;
  }

  [[nodiscard]] KVSIEVE_TARGET Tile locate(int begin) const {
    Tile tile;
    for (int key = 0; key < kTileKeys; ++key) {
      const int slot = begin + key < length_ ? line_.slot(cache_, begin + key) : -1;
      const bool has_scales = !unscaled_.given();
      tile.values[key] = slot < 0 ? kZeros.data() : has_scales ? cache_.values(slot) : unscaled_.values(cache_, slot);
      tile.scales[key] = slot < 0 ? &kUnseenScale : has_scales ? cache_.scale(slot) : &kNoScale;
    }
    return tile;
  }

  KVSIEVE_TARGET TileScores score_tile(const Tile& tile, const Tile& next) {
    for (int key = 0; key < kTileKeys; ++key) {
      if (unscaled_.is_bfloat16) {
        Decoder::decode_bfloat16(tile.values[key], keys_[key]);
      } else {
        Decoder::decode(cache_.format, tile.values[key], cache_.chunk_stride(), tile.scales[key], keys_[key]);
      }
      for (int byte = 0; byte < kDim; byte += 64) __builtin_prefetch(next.values[key] + byte);
      __builtin_prefetch(next.scales[key]);
    }

    Vector totals[kTileKeys] = {};
    for (int vector = 0; vector < num_vectors_; vector += 2) {
      for (int key = 0; key < kTileKeys; key += Level::kKeysAtOnce) {
        if (vector + 1 < num_vectors_) {
          add_heads<2>(vector, key, totals);
        } else {
          add_heads<1>(vector, key, totals);
        }
      }
    }

    // The scales multiply whole vectors, because some cores stall on each instruction that meets a subnormal.
    TileScores scores{};
    TileScores scales{};
    for (int key = 0; key < kTileKeys; ++key) {
      const bool seen = tile.values[key] != kZeros.data();
      scores[key] = seen ? Level::sum_lanes(totals[key]) : 1.0F;
      scales[key] = seen && has_block_scales(cache_.format) ? 1.0F : *tile.scales[key];  // those are in the sums
    }
    for (std::size_t key = 0; key < scores.size(); key += kLanes) {
      const Vector product = load(&scores[key]) * load(&scales[key]);
      std::memcpy(&scores[key], &product, sizeof(product));
    }
    if (has_block_scales(cache_.format)) rescore_extremes(tile, scores);
    return scores;
  }

  void rescore_extremes(const Tile& tile, TileScores& scores) const {
    for (int key = 0; key < kTileKeys; ++key) {
      if (tile.values[key] == kZeros.data() || !(is_extreme_ || has_extreme_scales(tile.scales[key]))) continue;
      scores[key] = source_.score_in_float64(tile.values[key], tile.scales[key]);
    }
  }

  // Adds weight * relu(query . key) to `totals`, for kVectors vectors of heads and Level::kKeysAtOnce keys.
  template <int kVectors>
  KVSIEVE_TARGET void add_heads(int first_vector, int first_key, Vector* totals) const {
    Vector sums[Level::kKeysAtOnce][kVectors] = {};
    for (int word = 0; word < kWords; ++word) {
#pragma GCC unroll 12
      for (int key = 0; key < Level::kKeysAtOnce; ++key) {
#pragma GCC unroll 2
        for (int i = 0; i < kVectors; ++i) {
          sums[key][i] = Level::dot(sums[key][i], load(query_[first_vector + i][word]), keys_[first_key + key][word]);
        }
      }
    }
#pragma GCC unroll 12
    for (int key = 0; key < Level::kKeysAtOnce; ++key) {
#pragma GCC unroll 2
      for (int i = 0; i < kVectors; ++i) {
        const Vector positive = sums[key][i] < Vector{} ? Vector{} : sums[key][i];  // NaN stays
        totals[first_key + key] += load(weights_[first_vector + i]) * positive;
      }
    }
  }

  Query source_;
  bool is_extreme_;
  PagedCache cache_;
  UnscaledKeys unscaled_;
  TableLine line_;
  int length_;
  int num_vectors_;
  alignas(64) float weights_[kMaxVectors][kLanes];
  alignas(64) float keys_[kTileKeys][kWords];
  alignas(64) float query_[kMaxVectors][kWords][kLanes];
};

// Formats of one dimension share a scorer.
template <class Level>
std::unique_ptr<RowScorer> make_tiled_scorer(const IndexerParams& params, int row) {
  if (params.unscaled.dim == 128) return std::make_unique<TiledScorer<Level, 128>>(params, row);
  if (params.unscaled.dim == 256) return std::make_unique<TiledScorer<Level, 256>>(params, row);
  std::unique_ptr<RowScorer> scorer;
  KeyFormats::with(params.cache.format, [&]<class Format>(Format) {
    scorer = std::make_unique<TiledScorer<Level, Format::kDim>>(params, row);
  });
  return scorer;
}

}  // namespace kvsieve::cpu

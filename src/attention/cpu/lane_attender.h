// The attention loop of every SIMD level: two matrix products and an online softmax, with queries in the vector lanes.
// Lanes never mix, so a query's bits do not depend on its neighbours.
//
// A level's file defines KVSIEVE_TARGET as its target attribute, includes this header, and calls make_lane_attender
// with a type in its anonymous namespace, so that no code for one instruction set is ever linked in for another:
//
//   Vector                              float lanes, with the compiler's vector operators
//   kVectorsAtOnce, kLinesAtOnce        the block of sums that fits the registers; 1 or 2, and a divisor of 12
//   from_half(bits), from_bfloat16(bits)   one vector of 16-bit values, exactly
//   multiply_add(lanes, value, sums)    sums + lanes * value
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <limits>

#include "attention/cpu/attender.h"
#include "attention/cpu/key_kinds.h"
#include "attention/cpu/prefetcher.h"

namespace kvsieve::cpu {

template <class Level, class Keys>
class LaneAttender final : public Attender {
 public:
  KVSIEVE_TARGET LaneAttender(const QueryParams& params, const KeySource& source, const QueryTile& tile)
      : params_(params), source_(source), tile_(tile), num_vectors_(ceil_div(tile.num_queries, kLanes)) {
    // Lanes past the last query repeat it.
    for (int lane = 0; lane < num_vectors_ * kLanes; ++lane) {
      const int query = tile.first_query + std::min(lane, tile.num_queries - 1);
      const int row = query / params.num_heads;
      alignas(64) float values[Keys::kDim];
      const Token token = token_at(params.queries.latent, params.queries.rope, row, query % params.num_heads);
      Keys::decode_query(token, params.dtype, values);
      for (int dim = 0; dim < Keys::kDim; ++dim) queries_[dim][lane] = values[dim];
      visible_[lane] = static_cast<float>(source.visible(tile, row));
    }
    std::fill(queries_ + Keys::kDim, queries_ + kKeyDim, Lanes{});
    for (auto& key : keys_) std::fill(key + Keys::kDim, key + kKeyStride, 0.0F);
  }

  KVSIEVE_TARGET void attend(int segment, SoftmaxState& state) override {
    state.clear();
    const int end = std::min((segment + 1) * kSegmentKeys, tile_.length);
    KeyBlock block = locate(segment * kSegmentKeys);
    for (int begin = segment * kSegmentKeys; begin < end; begin += kBlockKeys) {
      const KeyBlock next = locate(begin + kBlockKeys);
      start_fetching(next);
      decode_keys(block);
      for (int vector = 0; vector < num_vectors_; vector += kVectorsAtOnce) {
        if (vector + kVectorsAtOnce <= num_vectors_) {
          add_block<kVectorsAtOnce>(block, vector * kLanes, state);
        } else {
          add_block<1>(block, vector * kLanes, state);
        }
      }
      block = next;
    }
  }

 private:
  using Vector = typename Level::Vector;
  using Lanes = SoftmaxState::Lanes;
  using Prefetcher = KeyPrefetcher<kBlockKeys, Keys::kBytes>;

  static constexpr int kLanes = sizeof(Vector) / sizeof(float);
  static constexpr int kVectorsAtOnce = Level::kVectorsAtOnce;
  static constexpr int kLinesAtOnce = Level::kLinesAtOnce;
  static constexpr int kKeyDim = round_up(Keys::kDim, kBlockKeys);  // padded with zeros to whole steps
  static constexpr int kValueDim = round_up(Keys::kOutDim, 12);
  static constexpr int kKeyStride = round_up(greater(int{kKeyDim}, Keys::kFirstOut + kValueDim), 16) |
                                    16;  // an odd number of cache lines, so that keys use every set
  // Both products go in steps of about kBlockKeys terms, and each step fetches its share of the next block.
  static constexpr int kStepsPerBlock = (kKeyDim + kValueDim) / kLinesAtOnce;
  static constexpr int kFetchesPerStep = ceil_div(Prefetcher::kMaxLines, kStepsPerBlock);
  static constexpr float kInfinity = std::numeric_limits<float>::infinity();
  static_assert(kSegmentKeys % kBlockKeys == 0 && kBlockKeys % kLinesAtOnce == 0);
  static_assert(kValueDim % kLinesAtOnce == 0 && kValueDim <= kKeyDim);

  template <int kVectors>
  using Sums = Vector[kLinesAtOnce][kVectors];

  KVSIEVE_TARGET static Vector load(const float* lanes) {
    Vector vector;
    std::memcpy(&vector, lanes, sizeof(vector));
    return vector;
  }

  KVSIEVE_TARGET static void store(float* lanes, Vector vector) { std::memcpy(lanes, &vector, sizeof(vector)); }

  KVSIEVE_TARGET static Vector splat(float value) { return Vector{} + value; }

  // 2^x for x <= 0, to a relative 2e-7. It is exactly 1 at 0, NaN for NaN, and 0 where it would come near a subnormal.
  KVSIEVE_TARGET static Vector exp2(Vector x) {
    constexpr float kRounder = 0x1.8p23F + 127;  // adding it leaves a biased exponent in the low bits
    constexpr std::array kTaylor{1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F, 5.5504109e-2F, 0.24022651F, 0.69314718F};
    const Vector rounded = x + kRounder;
    const Vector fraction = x - (rounded - kRounder);
    Vector series{};
    for (const float coefficient : kTaylor) series = (series + coefficient) * fraction;
    using Bits = decltype(x < rounded);
    const auto power = reinterpret_cast<Vector>(reinterpret_cast<Bits>(rounded) << 23);
    return x < -120.0F ? Vector{} : (series + 1.0F) * power;
  }

  [[nodiscard]] KVSIEVE_TARGET KeyBlock locate(int begin) const {
    return source_.locate(tile_, std::min(begin, tile_.length), std::min(begin + kBlockKeys, tile_.length));
  }

  KVSIEVE_TARGET void start_fetching(const KeyBlock& block) {
    prefetcher_.clear();
    for (int key = 0; key < block.num_keys; ++key) Keys::prefetch(block, key, prefetcher_);
  }

  void decode_keys(const KeyBlock& block) {
    for (int key = 0; key < block.num_keys; ++key) Keys::decode(block, key, params_.dtype, keys_[key]);
    for (int key = block.num_keys; key % kLinesAtOnce != 0; ++key) std::ranges::fill(keys_[key], 0.0F);
  }

  // Adds the block's keys to kVectors vectors of queries, from `lane` on.
  template <int kVectors>
  KVSIEVE_TARGET void add_block(const KeyBlock& block, int lane, SoftmaxState& state) {
    for (int key = 0; key < block.num_keys; key += kLinesAtOnce) find_logits<kVectors>(key, lane);

    Vector rescales[kVectors];
    for (int i = 0; i < kVectors; ++i) rescales[i] = to_weights(block, lane + i * kLanes, state);

    for (int dim = 0; dim < kValueDim; dim += kLinesAtOnce) {
      prefetcher_.fetch(kFetchesPerStep);
      add_values<kVectors>(block, dim, lane, rescales, state);
    }
  }

  // sums[line] += lanes * values[line * stride]
  template <int kVectors>
  [[gnu::always_inline]] KVSIEVE_TARGET static void add_products(const float* lanes, const float* values,
                                                                 std::ptrdiff_t stride, Sums<kVectors>& sums) {
#pragma GCC unroll 12
    for (int line = 0; line < kLinesAtOnce; ++line) {
#pragma GCC unroll 2
      for (std::ptrdiff_t i = 0; i < kVectors; ++i) {
        sums[line][i] = Level::multiply_add(load(lanes + i * kLanes), values[line * stride], sums[line][i]);
      }
    }
  }

  template <int kVectors>
  [[gnu::always_inline]] KVSIEVE_TARGET static void store_sums(const Sums<kVectors>& sums, Lanes* lines, int lane) {
#pragma GCC unroll 12
    for (int line = 0; line < kLinesAtOnce; ++line) {
#pragma GCC unroll 2
      for (int i = 0; i < kVectors; ++i) store(&lines[line][lane + i * kLanes], sums[line][i]);
    }
  }

  // Puts the dot products with kLinesAtOnce keys in weights_.
  template <int kVectors>
  KVSIEVE_TARGET void find_logits(int first_key, int lane) {
    Sums<kVectors> sums = {};
    const float* const keys = &keys_[0][0] + std::ptrdiff_t{first_key} * kKeyStride;
    for (int first_dim = 0; first_dim < kKeyDim; first_dim += kBlockKeys) {
      prefetcher_.fetch(kFetchesPerStep);
#pragma GCC unroll 2
      for (int dim = first_dim; dim < first_dim + kBlockKeys; ++dim) {
        add_products<kVectors>(&queries_[dim][lane], keys + dim, kKeyStride, sums);
      }
    }
    store_sums<kVectors>(sums, &weights_[first_key], lane);
  }

  // Turns one vector's dot products into weights, and brings its max and sum up to date. Returns the factor that
  // brings its values up to date.
  KVSIEVE_TARGET Vector to_weights(const KeyBlock& block, int lane, SoftmaxState& state) {
    const Vector visible = load(&visible_[lane]);
    const Vector old_max = load(&state.max[lane]);
    Vector max = old_max;
    for (int key = 0; key < block.num_keys; ++key) {
      const Vector scaled = load(&weights_[key][lane]) * params_.scale_log2;
      const Vector logits = block.positions[key] < visible ? scaled : splat(-kInfinity);
      store(&weights_[key][lane], logits);
      max = logits > max ? logits : max;  // a NaN reaches the sum instead
    }

    const Vector base = max == -kInfinity ? Vector{} : max;
    const Vector rescale = exp2(old_max - base);
    Vector sum = load(&state.sum[lane]) * rescale;
    for (int key = 0; key < block.num_keys; ++key) {
      const Vector weights = exp2(load(&weights_[key][lane]) - base);
      store(&weights_[key][lane], weights);
      sum += weights;
    }
    store(&state.max[lane], max);
    store(&state.sum[lane], sum);
    return rescale;
  }

  // Adds the weighted keys to kLinesAtOnce dimensions of the values.
  template <int kVectors>
  KVSIEVE_TARGET void add_values(const KeyBlock& block, int first_dim, int lane, const Vector* rescales,
                                 SoftmaxState& state) const {
    Lanes* const lines = &state.values[first_dim];
    Sums<kVectors> sums;
#pragma GCC unroll 12
    for (int line = 0; line < kLinesAtOnce; ++line) {
#pragma GCC unroll 2
      for (int i = 0; i < kVectors; ++i) sums[line][i] = load(&lines[line][lane + i * kLanes]) * rescales[i];
    }
#pragma GCC unroll 2
    for (int key = 0; key < block.num_shared; ++key) {
      add_products<kVectors>(&weights_[key][lane], &keys_[key][Keys::kFirstOut + first_dim], 1, sums);
    }
    store_sums<kVectors>(sums, lines, lane);

    // A weight of 0 is not enough for a query that does not see a key, since the key may hold a NaN.
    for (int key = block.num_shared; key < block.num_keys; ++key) {
      for (int at = lane; at < lane + kVectors * kLanes; at += kLanes) {
        const auto sees = block.positions[key] < load(&visible_[at]);
        for (int line = 0; line < kLinesAtOnce; ++line) {
          const Vector before = load(&lines[line][at]);
          const Vector after =
              Level::multiply_add(load(&weights_[key][at]), keys_[key][Keys::kFirstOut + first_dim + line], before);
          store(&lines[line][at], sees ? after : before);
        }
      }
    }
  }

  const QueryParams& params_;
  const KeySource& source_;
  QueryTile tile_;
  int num_vectors_;
  Prefetcher prefetcher_;
  alignas(64) Lanes visible_;  // how many keys each query sees; it never falls
  alignas(64) Lanes queries_[kKeyDim];
  alignas(64) Lanes weights_[kBlockKeys];
  alignas(64) float keys_[kBlockKeys][kKeyStride];
};

// Formats of the same dimensions share an attender.
template <class Level>
std::unique_ptr<Attender> make_lane_attender(const QueryParams& params, const KeySource& source,
                                             const QueryTile& tile) {
  if (params.head_dim == 128) return std::make_unique<LaneAttender<Level, HeadKeys<Level, 128>>>(params, source, tile);
  if (params.head_dim == 256) return std::make_unique<LaneAttender<Level, HeadKeys<Level, 256>>>(params, source, tile);
  std::unique_ptr<Attender> attender;
  TokenFormats::with(params.format, [&]<class Format>(Format) {
    attender = std::make_unique<LaneAttender<Level, LatentKeys<Level, QueryOf<Format>>>>(params, source, tile);
  });
  return attender;
}

}  // namespace kvsieve::cpu

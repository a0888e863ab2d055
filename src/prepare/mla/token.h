// The work of prepare_mla on one token, and on one query.
#pragma once

#include <cstdint>

#include "formats/token_formats.h"
#include "prepare/keys.h"
#include "prepare/mla/params.h"
#include "prepare/token_blocks.h"

namespace kvsieve {

inline constexpr int kLatentVectors = kLatentDim / kVectorDim;

// A lane's part of the 64 values that RoPE turns, as two scale blocks of a LaneVector.
template <class Lanes>
struct RopeValues {
  static constexpr int kRun = kRunOf<Lanes>;
  float at[2][kRun];

  template <DType kType>
  KVSIEVE_HOST_DEVICE void load(const Lanes& lanes, const void* values) {
    const Element<kType>* const first = RawVector<kType, Lanes>::first_of(lanes, values);
    const RawRun<kType, kRun> runs[] = {load_as<RawRun<kType, kRun>>(first),
                                        load_as<RawRun<kType, kRun>>(first + kFp4ValuesPerScale)};
    KVSIEVE_UNROLL
    for (int i = 0; i < 2 * kRun; ++i) at[i / kRun][i % kRun] = runs[i / kRun][i % kRun];
  }
};

// `index` counts the heads of all rows.
template <DType kType, class Lanes>
KVSIEVE_HOST_DEVICE void rotate_query(const Lanes& lanes, const MlaParams& params, int index) {
  static_assert(kRunOf<Lanes> > 1, "no lane waits for another, so a warp need not be whole");
  const int row = params.num_heads.quotient(index);
  const int head = index - row * params.num_heads;
  Rotator<Lanes> rotator(lanes, params.rotation);
  lanes.await(params.q_pe.at(row, head));

  const RawIndex position = params.rotation.positions[row].load();
  RopeValues<Lanes> values{};
  values.template load<kType>(lanes, params.q_pe.at(row, head));
  rotator.load(position.below(params.rotation.num_positions) ? position.low : 0);
  rotator.rope(values.at[0], values.at[1]);
  store_runs<kType>(lanes, values.at, const_cast<char*>(params.out.at(row, head)));  // NOLINT(*-const-cast)
}

// A lane's part of a token.
template <class Lanes>
class LaneToken {
 public:
  using Vector = LaneVector<Lanes>;

  KVSIEVE_HOST_DEVICE LaneToken(const Lanes& lanes, const TokenParams& params) : lanes_(lanes), params_(params) {}

  template <DType kType>
  KVSIEVE_HOST_DEVICE void load(const void* latent, const void* rope) {
    using Raw = RawVector<kType, Lanes>;
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v) {
      latent_[v] = Raw(Raw::first_of(lanes_, latent) + std::ptrdiff_t{v} * kVectorDim).widened();
    }
    rope_.template load<kType>(lanes_, rope);
  }

  KVSIEVE_HOST_DEVICE void normalise() {
    if (params_.norm_weight == nullptr) return;
    if (params_.norm_dtype == DType::kFloat32) return normalise<DType::kFloat32>();
    params_.norm_dtype == DType::kFloat16 ? normalise<DType::kFloat16>() : normalise<DType::kBFloat16>();
  }

  KVSIEVE_HOST_DEVICE void rotate(const Rotator<Lanes>& rotator) { rotator.rope(rope_.at[0], rope_.at[1]); }

  KVSIEVE_HOST_DEVICE void round_to_bfloat16() {
    KVSIEVE_UNROLL
    for (Vector& vector : latent_) vector.round_to_bfloat16();
    KVSIEVE_UNROLL
    for (int i = 0; i < 2 * kRun; ++i) rope_.at[i / kRun][i % kRun] = nearest_bfloat16(rope_.at[i / kRun][i % kRun]);
  }

  // The 512 values without RoPE.
  template <DType kType>
  KVSIEVE_HOST_DEVICE void write_latent(char* values) const {
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v)
      store_runs<kType>(lanes_, latent_[v].at, values + v * sizeof(Element<kType>[kVectorDim]));
  }

  // The addresses are those of the token's two parts.
  KVSIEVE_HOST_DEVICE void store(std::uint8_t* values, std::uint8_t* rest) const {
    const TokenFormat format = params_.target.parts.format;
    if (is_widened(format))
      return TokenFormats::with(format, [&]<WidenedToken Format>(Format) { store_blocks<Format>({values, rest}); });
    if (format != kHalfTokens)
      return TokenFormats::with(format, [&]<PreparedToken Format>(Format) { store_packed<Format>(values, rest); });
    params_.target.dtype == DType::kFloat16 ? store_halves<DType::kFloat16>(values, rest)
                                            : store_halves<DType::kBFloat16>(values, rest);
  }

 private:
  static constexpr int kRun = kRunOf<Lanes>;
  static constexpr int kLast = kLatentVectors - 1;

  template <DType kWeightType>
  KVSIEVE_HOST_DEVICE void normalise() {
    using Raw = RawVector<kWeightType, Lanes>;
    Raw weights[kLatentVectors];
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v) {
      weights[v] = Raw(Raw::first_of(lanes_, params_.norm_weight) + std::ptrdiff_t{v} * kVectorDim);
    }
    const float gain = rms_gain(lanes_, latent_, params_.eps);
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v) {
      Vector::for_each([&](int b, int i) {
        latent_[v].at[b][i] = product(product(latent_[v].at[b][i], gain), weights[v].at[b][i]);
      });
    }
    if (params_.has_kpe) return;
    KVSIEVE_UNROLL
    for (int i = 0; i < 2 * kRun; ++i) rope_.at[i / kRun][i % kRun] = latent_[kLast].at[2 + i / kRun][i % kRun];
  }

  // The rotated values are quantised too.
  template <class Format>
  KVSIEVE_HOST_DEVICE void store_blocks(const CodePlace& place) const {
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v) {
      Vector vector = latent_[v];
      Vector::for_each([&](int b, int i) {
        if (v == kLast && b >= 2) vector.at[b][i] = rope_.at[b % 2][i];
      });
      store_token_blocks<Format>(lanes_, vector, v * kVectorDim, place);
    }
  }

  template <class Format>
  KVSIEVE_HOST_DEVICE void store_packed(std::uint8_t* values, std::uint8_t* rest) const {
    Words<std::uint32_t, Format::kScaleBytes / 4> scales{};
    store_codes<Format>(values, scales.at);
    if (lanes_.index == 0) store_as(rest, scales);
    store_runs<DType::kBFloat16>(lanes_, rope_.at, values + Format::kPlainByte);
  }

  // Stores the codes of scale kScale and of those after it, and adds the scales to their words.
  template <class Format, int kScale = 0>
  KVSIEVE_HOST_DEVICE void store_codes(std::uint8_t* values, std::uint32_t* scale_words) const {
    using Scale = typename Format::Scale;
    constexpr int kCount = Format::kValuesPerScale / kFp4ValuesPerScale;
    static_assert(kScaleBlocks % kCount == 0 && Format::kValuesPerScale % kFp4ValuesPerScale == 0);
    constexpr std::ptrdiff_t kVector = kScale * kCount / kScaleBlocks;
    const float scale = store_fp8<kScale * kCount % kScaleBlocks, kCount>(
        lanes_, latent_[kVector], 1.0F, Scale::rounding(params_.rounding), values + kVector * kVectorDim);
    scale_words[kScale * Scale::kBits / 32] |= std::uint32_t{Scale::from_float(scale)} << kScale * Scale::kBits % 32;
    if constexpr (kScale + 1 < Format::kScales) store_codes<Format, kScale + 1>(values, scale_words);
  }

  template <DType kType>
  KVSIEVE_HOST_DEVICE void store_halves(std::uint8_t* values, std::uint8_t* rest) const {
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v) {
      const int count = v < kLast || params_.has_kpe ? kScaleBlocks : kScaleBlocks - 2;
      store_runs<kType>(lanes_, latent_[v].at, values + v * sizeof(Element<kType>[kVectorDim]), count);
    }
    store_runs<kType>(lanes_, rope_.at, rest);
  }

  const Lanes& lanes_;
  const TokenParams& params_;
  Vector latent_[kLatentVectors]{};
  RopeValues<Lanes> rope_{};
};

// A token's place in the cache, as CachePlace is a key's.
class TokenPlace {
 public:
  KVSIEVE_HOST_DEVICE TokenPlace(const TokenParams& params, bool is_live, RawIndex table_line, int key)
      : params_(params),
        key_(key),
        entry_(params.batch.entry(is_live, table_line, key, params.target.parts.page_size.quotient(key))) {}

  // Does nothing if there is no such place.
  template <class Lanes>
  KVSIEVE_HOST_DEVICE void store(const LaneToken<Lanes>& token) const {
    const PackedCache& cache = params_.target.parts;
    const bool holds_slots = params_.batch.holds_slots;
    if (!entry_.below(holds_slots ? cache.num_slots : params_.target.num_pages)) return;
    const int page = holds_slots ? cache.page_size.quotient(entry_.low) : entry_.low;
    const int offset = cache.page_size.remainder(holds_slots ? entry_.low : key_);
    token.store(cache.values + page * cache.page_stride + offset * cache.values_stride,
                cache.rest + page * params_.target.rest_page_stride + offset * cache.rest_stride);
  }

 private:
  const TokenParams& params_;
  int key_;
  RawIndex entry_;
};

// There is at least one request. `find_request` is as for RowOwner.
template <DType kType, class Lanes, class FindRequest>
KVSIEVE_HOST_DEVICE void prepare_token(const Lanes& lanes, const MlaParams& params, int row,
                                       const FindRequest& find_request) {
  Rotator<Lanes> rotator(lanes, params.rotation);
  lanes.await(params.latent.at(row), rotator.address());

  const RawIndex position = params.rotation.positions[row].load();
  LaneToken<Lanes> token(lanes, params);
  token.template load<kType>(params.latent.at(row), params.rope.at(row));
  const RowOwner owner(params.batch, row, find_request);
  const bool is_live = owner.exists & position.below(params.rotation.num_positions);
  const int key = is_live ? position.low : 0;
  rotator.load(key);
  const TokenPlace place(params, is_live, owner.table_line, key);

  token.normalise();
  token.rotate(rotator);
  place.store(token);
}

}  // namespace kvsieve

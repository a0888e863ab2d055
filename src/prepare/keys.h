// The work on one key: norm, rotation, quantisation, and its place in the cache.
#pragma once

#include "prepare/norm.h"
#include "prepare/params.h"
#include "prepare/quantise.h"
#include "prepare/rotation.h"

namespace kvsieve {

// A request's rows, as they were loaded from q_indptr.
struct RawRows {
  RawIndex first;
  RawIndex end;

  KVSIEVE_HOST_DEVICE RawRows(const KeyPaging& batch, int request)
      : first(batch.q_indptr[request].load()), end(batch.q_indptr[request + 1].load()) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE RowRange clamped(const KeyPaging& batch) const {
    return {first.clamped(batch.num_rows), end.clamped(batch.num_rows)};
  }
};

// What says where a row's key goes. The loads start when it is made. With q_indptr, find_request(row) gives the only
// request that may own the row.
struct RowOwner {
  int request;
  RawIndex table_line;
  bool exists;

  template <class FindRequest>
  KVSIEVE_HOST_DEVICE RowOwner(const KeyPaging& batch, int row, const FindRequest& find_request) {
    const bool is_ragged = batch.q_indptr.is_given();
    request = is_ragged ? find_request(row) : row;
    table_line = batch.table.raw_line(request);
    const RowRange rows = is_ragged ? RawRows(batch, request).clamped(batch) : RowRange{row, row + 1};
    exists = (row >= rows.begin) & (row < rows.end);
  }
};

// A key's place in the cache. The page id is loaded when it is made.
class CachePlace {
 public:
  // `key` counts a request's keys. Without `is_live` there is no place.
  KVSIEVE_HOST_DEVICE CachePlace(const PrepareKeyParams& params, PrepareOptions options, bool is_live,
                                 RawIndex table_line, int key)
      : cache_(params.cache),
        unscaled_(options.unscaled),
        holds_slots_(params.batch.holds_slots),
        key_(key),
        entry_(params.batch.entry(is_live, table_line, key, cache_.page_of(key))) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool exists() const { return entry_.below(cache_.num_pages << entry_shift()); }

  // These two are for a place that exists.
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* values() const {
    if (unscaled_.given()) return cache_.data + page_start() + static_cast<unsigned>(offset() * unscaled_.bytes());
    return cache_.values(offset()) + page_start();
  }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* scale() const {
    if (unscaled_.given()) return nullptr;
    return cache_.scales + page_start() + static_cast<unsigned>(offset() * kScaleBytes);
  }

 private:
  [[nodiscard]] KVSIEVE_HOST_DEVICE int entry_shift() const { return holds_slots_ ? cache_.page_shift : 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int offset() const { return cache_.offset_of(holds_slots_ ? entry_.low : key_); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::int64_t page_start() const {
    return (static_cast<unsigned>(entry_.low) >> entry_shift()) * cache_.page_stride_bytes;
  }

  const PagedCache& cache_;
  UnscaledKeys unscaled_;
  bool holds_slots_;
  int key_;
  RawIndex entry_;
};

// A key between its norm and the cache. All the lanes make it, and then all or none write it.
template <DType kType, class Lanes>
class TransformedKey {
 public:
  // Normalises and rotates `raw`, which was loaded from `first`.
  KVSIEVE_HOST_DEVICE TransformedKey(const Lanes& lanes, const PrepareKeyParams& params, PrepareOptions options,
                                     const Normaliser<Lanes>& normaliser, const Rotator<Lanes>& rotator,
                                     const RawVector<kType, Lanes>& raw, const Element<kType>* first)
      : lanes_(lanes), params_(params), options_(options), first_(first), vector_(raw.widened()) {
    // A pool's shares add up to 1, so the norm's weight and bias can follow the pooling of standardised tokens.
    const bool is_standardised = options.pools && params.compressor.token_eps > 0;
    if (!is_standardised) moments_ = normaliser.template measure<kType>(vector_, first);
    normaliser.apply(vector_, moments_);
    if (options.rounds) vector_.round_to_bfloat16();
    factor_ = rotator.rotate(vector_);
    if (options.rounds) vector_.round_to_bfloat16();
  }

  // To the addresses of a CachePlace.
  KVSIEVE_HOST_DEVICE void write(std::uint8_t* values, std::uint8_t* scale) const {
    if (options_.unscaled.given()) return write_unscaled(values);
    std::uint32_t bits = 0;
    if (holds<E2m1>(params_.cache.format)) {
      bits = store_fp4(lanes_, vector_, factor_, smallest_fp4_amax(options_.rounds), values);
    } else {
      const int chunk_stride = params_.cache.chunk_stride();
      bits = std::bit_cast<std::uint32_t>(store_fp8(lanes_, vector_, factor_, params_.rounding, values, chunk_stride));
    }
    if (lanes_.index == 0) store_as(scale, bits);
  }

 private:
  KVSIEVE_HOST_DEVICE void write_unscaled(std::uint8_t* values) const {
    store_unscaled(lanes_, vector_, factor_, options_.unscaled, values);
    if (!options_.is_wide()) return;
    LaneVector<Lanes> second = second_half<kType, Lanes>(first_);
    Normaliser<Lanes>(lanes_, params_.norm, options_, kVectorDim).apply(second, moments_);
    store_unscaled(lanes_, second, 1.0F, options_.unscaled, values, 1);
  }

  const Lanes& lanes_;
  const PrepareKeyParams& params_;
  PrepareOptions options_;
  const Element<kType>* first_;
  LaneVector<Lanes> vector_;
  Moments moments_;
  float factor_ = 1;  // as Rotator::rotate returns it
};

// Of the floats that a compressor has pooled.
template <class Lanes>
KVSIEVE_HOST_DEVICE TransformedKey<DType::kFloat32, Lanes> transform_pooled(
    const Lanes& lanes, const PrepareKeyParams& params, PrepareOptions options, const Normaliser<Lanes>& normaliser,
    const Rotator<Lanes>& rotator, const float* pooled) {
  const auto* const first = RawVector<DType::kFloat32, Lanes>::first_of(lanes, pooled);
  return {lanes, params, options, normaliser, rotator, load_floats(lanes, pooled), first};
}

// Stores a row's own key, if the row is the last of that key's tokens.
template <DType kType, class Lanes, class FindRequest>
KVSIEVE_HOST_DEVICE void prepare_key(const Lanes& lanes, const PrepareParams& params, PrepareOptions options, int row,
                                     const FindRequest& find_request) {
  const PrepareKeyParams& keys = params.keys;
  const NearIndices::Place position_at = params.rotation.positions[row];
  const auto* const values_at = RawVector<kType, Lanes>::first_of(lanes, keys.row(row));
  Rotator<Lanes> rotator(lanes, params.rotation, options.lacks_rope);
  lanes.await(position_at.address, values_at, rotator.address());

  const RawIndex position = position_at.load();
  const RawVector<kType, Lanes> raw(values_at);
  const Normaliser<Lanes> normaliser(lanes, keys.norm, options);
  const RowOwner owner(keys.batch, row, find_request);

  const int others = (1 << options.key_shift) - 1;  // the key's tokens before this one
  const bool is_live =
      owner.exists & position.below(params.rotation.num_positions) & ((position.low & others) == others);
  rotator.load(is_live ? position.low - others : 0);
  const CachePlace place(keys, options, is_live, owner.table_line, position.low >> options.key_shift);

  const TransformedKey<kType, Lanes> key(lanes, keys, options, normaliser, rotator, raw, values_at);
  if (place.exists()) key.write(place.values(), place.scale());
}

}  // namespace kvsieve

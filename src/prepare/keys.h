// The work on one key: norm, rotation, quantisation, and its place in the cache.
#pragma once

#include <cmath>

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

// The norm's parameters, which are loaded when it is made.
template <class Lanes>
class Normaliser {
 public:
  KVSIEVE_HOST_DEVICE Normaliser(const Lanes& lanes, const PrepareKeyParams& params)
      : lanes_(lanes), params_(params), weight_(load_floats(lanes, params.norm_weight)) {
    if (is_layer_norm()) bias_ = load_floats(lanes, params.norm_bias);
  }

  KVSIEVE_HOST_DEVICE void normalise(LaneVector<Lanes>& vector) const {
    if (is_layer_norm()) {
      const float mean = mean_of(lanes_, vector, [](float value) { return value; });
      LaneVector<Lanes>::for_each([&](int b, int i) { vector.at[b][i] -= mean; });
    }
    const float variance = mean_of(lanes_, vector, [](float value) { return product(value, value); });
    const float gain = 1.0F / std::sqrt(variance + params_.eps);
    LaneVector<Lanes>::for_each([&](int b, int i) {
      vector.at[b][i] = product(product(vector.at[b][i], gain), weight_.at[b][i]) + bias_.at[b][i];
    });
  }

 private:
  using Floats = RawVector<DType::kFloat32, Lanes>;

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_layer_norm() const { return params_.norm_bias != nullptr; }

  const Lanes& lanes_;
  const PrepareKeyParams& params_;
  Floats weight_;
  Floats bias_;
};

// A key's place in the cache. The page id is loaded when it is made.
class CachePlace {
 public:
  // `key` counts a request's keys. Without `is_live` there is no place.
  KVSIEVE_HOST_DEVICE CachePlace(const PrepareKeyParams& params, bool is_live, RawIndex table_line, int key)
      : cache_(params.cache),
        holds_slots_(params.batch.holds_slots),
        key_(key),
        entry_(params.batch.entry(is_live, table_line, key, cache_.page_of(key))) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool exists() const { return entry_.below(cache_.num_pages << entry_shift()); }

  // These two are for a place that exists.
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* values() const { return cache_.values(offset()) + page_start(); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::uint8_t* scale() const {
    return cache_.scales + page_start() + static_cast<unsigned>(offset() * kScaleBytes);
  }

 private:
  [[nodiscard]] KVSIEVE_HOST_DEVICE int entry_shift() const { return holds_slots_ ? cache_.page_shift : 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int offset() const { return cache_.offset_of(holds_slots_ ? entry_.low : key_); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE std::int64_t page_start() const {
    return (static_cast<unsigned>(entry_.low) >> entry_shift()) * cache_.page_stride_bytes;
  }

  const PagedCache& cache_;
  bool holds_slots_;
  int key_;
  RawIndex entry_;
};

// Normalises and rotates a key. Returns the factor of Rotator::rotate.
template <class Lanes>
KVSIEVE_HOST_DEVICE float transform_key(const Normaliser<Lanes>& normaliser, const Rotator<Lanes>& rotator,
                                        V41Options v41, LaneVector<Lanes>& vector) {
  normaliser.normalise(vector);
  if (v41.rounds) vector.round_to_bfloat16();
  const float factor = rotator.rotate(vector);
  if (v41.rounds) vector.round_to_bfloat16();
  return factor;
}

// Quantises factor * vector to the addresses of a CachePlace.
template <class Lanes>
KVSIEVE_HOST_DEVICE void write_key(const Lanes& lanes, const PrepareKeyParams& params, V41Options v41,
                                   const LaneVector<Lanes>& vector, float factor, std::uint8_t* values,
                                   std::uint8_t* scale) {
  std::uint32_t bits = 0;
  if (holds<E2m1>(params.cache.format)) {
    bits = store_fp4(lanes, vector, factor, smallest_fp4_amax(v41.rounds), values);
  } else {
    const int chunk_stride = params.cache.chunk_stride();
    bits = std::bit_cast<std::uint32_t>(store_fp8(lanes, vector, factor, params.rounding, values, chunk_stride));
  }
  if (lanes.index == 0) store_as(scale, bits);
}

// Stores a row's own key, if the row is the last of that key's tokens.
template <DType kType, class Lanes, class FindRequest>
KVSIEVE_HOST_DEVICE void prepare_key(const Lanes& lanes, const PrepareParams& params, V41Options v41, int row,
                                     const FindRequest& find_request) {
  const PrepareKeyParams& keys = params.keys;
  const NearIndices::Place position_at = params.rotation.positions[row];
  const auto* const values_at = RawVector<kType, Lanes>::first_of(lanes, keys.row(row));
  Rotator<Lanes> rotator(lanes, params.rotation);
  lanes.await(position_at.address, values_at, rotator.address());

  const RawIndex position = position_at.load();
  const RawVector<kType, Lanes> raw(values_at);
  const Normaliser<Lanes> normaliser(lanes, keys);
  const RowOwner owner(keys.batch, row, find_request);

  const int others = (1 << v41.key_shift) - 1;  // the key's tokens before this one
  const bool is_live =
      owner.exists & position.below(params.rotation.num_positions) & ((position.low & others) == others);
  rotator.load(is_live ? position.low - others : 0);
  const CachePlace place(keys, is_live, owner.table_line, position.low >> v41.key_shift);

  LaneVector<Lanes> vector = raw.widened();
  const float factor = transform_key(normaliser, rotator, v41, vector);
  if (place.exists()) write_key(lanes, keys, v41, vector, factor, place.values(), place.scale());
}

}  // namespace kvsieve

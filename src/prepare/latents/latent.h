// The checked arguments of prepare_latents, and its work on one latent.
#pragma once

#include "prepare/compressor.h"
#include "prepare/faults.h"
#include "prepare/mla/token.h"

namespace kvsieve {

// `latent` has the rows' tokens. Above a ratio of 1 they are the compressor's, and less than 2 GiB apart.
struct LatentParams : TokenParams {
  CompressorParams compressor;
  char* out = nullptr;  // optional, contiguous [rows, 512]
  int ratio = 1;
  DType out_dtype = DType::kBFloat16;
  bool v41_rounding = false;

  [[nodiscard]] KVSIEVE_HOST_DEVICE CompressorInputs compressor_inputs() const {
    return {rotation, batch, compressor, latent.data, static_cast<int>(latent.row_bytes)};
  }
  [[nodiscard]] KVSIEVE_HOST_DEVICE Fault fault(int row) const {
    return row_fault(rotation, batch, ratio, row, ratio > 1);
  }
};

KVSIEVE_HOST_DEVICE constexpr PoolShape latent_pooling(int ratio) {
  return {kLatentDim, ratio, ratio == kCompressionRatio};
}

// Calls function.operator()<kRatio>(), and returns false for a ratio that no model has.
template <class Function>
bool with_latent_ratio(std::int64_t ratio, const Function& function) {
  const auto call_if = [&]<int kRatio>() {
    if (ratio == kRatio) function.template operator()<kRatio>();
    return ratio == kRatio;
  };
  return call_if.template operator()<1>() || call_if.template operator()<2>() || call_if.template operator()<4>() ||
         call_if.template operator()<128>();
}

template <class Lanes>
KVSIEVE_HOST_DEVICE void write_out(const LatentParams& params, const LaneToken<Lanes>& token, int row) {
  if (params.out == nullptr) return;
  const std::int64_t first = std::int64_t{row} * kLatentDim;
  if (params.out_dtype == DType::kFloat32) return token.template write_latent<DType::kFloat32>(params.out + 4 * first);
  if (params.out_dtype == DType::kFloat16) return token.template write_latent<DType::kFloat16>(params.out + 2 * first);
  token.template write_latent<DType::kBFloat16>(params.out + 2 * first);
}

// Normalises, rotates and stores a key's 512 values. The loads for that start when it is made.
template <class Lanes>
class LatentWriter {
 public:
  KVSIEVE_HOST_DEVICE LatentWriter(const Lanes& lanes, const LatentParams& params, const PooledKey& key)
      : lanes_(lanes),
        params_(params),
        row_(key.last_row),
        rotator_(lanes, params.rotation),
        place_(params, key.exists, key.table_line, key.index) {
    rotator_.load(key.rope_position);
  }

  // For a key that exists.
  template <DType kType>
  KVSIEVE_HOST_DEVICE void write(const void* values) const {
    LaneToken<Lanes> token(lanes_, params_);
    token.template load<kType>(values, static_cast<const Element<kType>*>(values) + (kLatentDim - kRopeDim));
    if (params_.v41_rounding) token.round_to_bfloat16();
    token.normalise();
    if (params_.v41_rounding) token.round_to_bfloat16();
    write_out(params_, token, row_);
    token.rotate(rotator_);
    if (params_.v41_rounding) token.round_to_bfloat16();
    place_.store(token);
  }

 private:
  const Lanes& lanes_;
  const LatentParams& params_;
  int row_;
  Rotator<Lanes> rotator_;
  TokenPlace place_;
};

// The key that a row completes. It exists just if a task of the compressor pools it. `find_request` is as for RowOwner.
template <int kRatio, class FindRequest>
KVSIEVE_HOST_DEVICE PooledKey key_of_row(const LatentParams& params, int row, const FindRequest& find_request) {
  if (params.batch.num_requests == 0) return {};
  const RawIndex position = params.rotation.positions[row].load();
  const RowOwner owner(params.batch, row, find_request);
  bool exists = owner.exists & position.below(params.rotation.num_positions);
  if constexpr (kRatio > 1) {
    const CompressorParams& compressor = params.compressor;
    const RawIndex state_line = compressor.state_rows[owner.request].load_or(owner.request);
    const RawIndex prefix = compressor.prefix_lens[owner.request].load_or(0);
    exists &= (position.low % kRatio == kRatio - 1) & state_line.below(compressor.num_state_lines) &
              (position.low >= prefix.clamped(kMaxPositions));
  }
  const int index = exists ? position.low / kRatio : 0;
  return {exists, index, index * kRatio, row, owner.table_line};
}

// A row that completes no key gets zeros in `out`. At a ratio of 1 the others store their own.
template <DType kType, int kRatio, class Lanes, class FindRequest>
KVSIEVE_HOST_DEVICE void prepare_latent_row(const Lanes& lanes, const LatentParams& params, int row,
                                            const FindRequest& find_request) {
  const PooledKey key = key_of_row<kRatio>(params, row, find_request);
  if (!key.exists) return write_out(params, LaneToken<Lanes>(lanes, params), row);
  if constexpr (kRatio == 1) LatentWriter<Lanes>(lanes, params, key).template write<kType>(params.latent.at(row));
}

// There are rows, and on CUDA the device is current.
namespace cpu {
void prepare_latents(const char* call, const LatentParams& params, const Context& context);
}

namespace gpu {
void prepare_latents(LatentParams params, const Context& context);
}

}  // namespace kvsieve

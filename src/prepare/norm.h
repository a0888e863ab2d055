// LayerNorm and RMSNorm of an index query or key.
#pragma once

#include <cmath>

#include "prepare/lane_vector.h"
#include "prepare/params.h"

namespace kvsieve {

// What a norm learns from its vector. The defaults change no value.
struct Moments {
  float mean = 0;
  float gain = 1;

  [[nodiscard]] KVSIEVE_HOST_DEVICE float standardised(float value) const { return product(value - mean, gain); }
};

template <class Lanes>
KVSIEVE_HOST_DEVICE float mean_square(const Lanes& lanes, const LaneVector<Lanes>& vector, float centre = 0) {
  return mean_of(lanes, vector, [&](float value) { return product(value - centre, value - centre); });
}

// A LayerNorm `centres`, and an RMSNorm does not.
template <class Lanes>
KVSIEVE_HOST_DEVICE Moments moments_of(const Lanes& lanes, const LaneVector<Lanes>& vector, bool centres, float eps) {
  const float mean = centres ? mean_of(lanes, vector, [](float value) { return value; }) : 0.0F;
  return {mean, 1.0F / std::sqrt(mean_square(lanes, vector, mean) + eps)};
}

// The second half of a wide vector, from where the lane's part of the first starts.
template <DType kType, class Lanes>
KVSIEVE_HOST_DEVICE LaneVector<Lanes> second_half(const Element<kType>* first) {
  return RawVector<kType, Lanes>(first + kVectorDim).widened();
}

// A norm's parameters for 128 values from `first` on. They are loaded when it is made.
template <class Lanes>
class Normaliser {
 public:
  KVSIEVE_HOST_DEVICE Normaliser(const Lanes& lanes, const NormParams& params, PrepareOptions options, int first = 0)
      : lanes_(lanes), params_(params), options_(options), weight_(load_floats(lanes, params.weight + first)) {
    if (is_layer_norm()) bias_ = load_floats(lanes, params.bias + first);
  }

  // `vector` was loaded from `first`.
  template <DType kType>
  [[nodiscard]] KVSIEVE_HOST_DEVICE Moments measure(const LaneVector<Lanes>& vector,
                                                    const Element<kType>* first) const {
    if (!options_.is_wide()) return moments_of(lanes_, vector, is_layer_norm(), params_.eps);
    const float both = mean_square(lanes_, vector) + mean_square(lanes_, second_half<kType, Lanes>(first));
    return {0, 1.0F / std::sqrt(product(both, 0.5F) + params_.eps)};
  }

  KVSIEVE_HOST_DEVICE void apply(LaneVector<Lanes>& vector, Moments moments) const {
    LaneVector<Lanes>::for_each([&](int b, int i) {
      const float gain = options_.has_unit_offset && params_.unit_offset ? 1.0F + weight_.at[b][i] : weight_.at[b][i];
      vector.at[b][i] = product(moments.standardised(vector.at[b][i]), gain) + bias_.at[b][i];
    });
  }

 private:
  using Floats = RawVector<DType::kFloat32, Lanes>;

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_layer_norm() const { return params_.bias != nullptr; }

  const Lanes& lanes_;
  const NormParams& params_;
  PrepareOptions options_;
  Floats weight_;
  Floats bias_;
};

}  // namespace kvsieve

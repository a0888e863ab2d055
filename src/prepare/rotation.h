// RoPE and the Hadamard transform.
#pragma once

#include "prepare/lane_vector.h"
#include "prepare/params.h"

namespace kvsieve {

KVSIEVE_HOST_DEVICE void butterfly(float& low, float& high) {
  const float sum = low + high;
  high = low - high;
  low = sum;
}

// Sylvester's transform without its factor, one bit of the index at a time from the lowest.
template <class Lanes>
KVSIEVE_HOST_DEVICE void hadamard(const Lanes& lanes, LaneVector<Lanes>& vector) {
  using Vector = LaneVector<Lanes>;
  KVSIEVE_UNROLL
  for (int distance = 1; distance < Vector::kRun; distance *= 2) {
    Vector::for_each([&](int b, int i) {
      if ((i & distance) == 0) butterfly(vector.at[b][i], vector.at[b][i + distance]);
    });
  }
  KVSIEVE_UNROLL
  for (int distance = 1; distance < Lanes::kCount; distance *= 2) {
    const float sign = (lanes.index & distance) != 0 ? -1.0F : 1.0F;  // its products are exact, and may be fused
    Vector::for_each(
        [&](int b, int i) { vector.at[b][i] = sign * vector.at[b][i] + exchange(lanes, vector.at[b][i], distance); });
  }
  KVSIEVE_UNROLL
  for (int distance = 1; distance < kScaleBlocks; distance *= 2) {
    Vector::for_each([&](int b, int i) {
      if ((b & distance) == 0) butterfly(vector.at[b][i], vector.at[b + distance][i]);
    });
  }
}

// Finds a lane's part of the table when it is made, loads it for a position, and then rotates a vector.
template <class Lanes>
class Rotator {
  static constexpr int kRun = kRunOf<Lanes>;

 public:
  KVSIEVE_HOST_DEVICE Rotator(const Lanes& lanes, const RotationParams& params, bool lacks_rope = false)
      : lanes_(lanes), params_(params), lacks_rope_(lacks_rope) {
    if (lacks_rope) return;
    first_ = params.table + floats_before(params.interleaved ? kRun * lanes.index / 2 : kRun * lanes.index);
    second_ = first_ + floats_before(params.interleaved ? kFp4ValuesPerScale / 2 : kRun / 2);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const float* address() const { return second_; }

  KVSIEVE_HOST_DEVICE void load(unsigned position) {
    if (lacks_rope_) return;
    angles_[0] = load_angles(first_ + std::size_t{position} * kRopeValues);
    angles_[1] = load_angles(second_ + std::size_t{position} * kRopeValues);
  }

  // After load(): it then turns the other way.
  KVSIEVE_HOST_DEVICE void invert() {
    KVSIEVE_UNROLL
    for (int i = 1; i < 2 * kLoaded; i += 2) angles_[i / kLoaded].at[i % kLoaded] *= -1.0F;
  }

  // Returns a factor that the values still lack, which costs nothing once it is folded into their scale.
  KVSIEVE_HOST_DEVICE float rotate(LaneVector<Lanes>& vector) const {
    constexpr float kHadamardFactor = 0.08838834764831845F;  // 128^-0.5
    if (params_.last) {
      rope(vector.at[2], vector.at[3]);
    } else {
      rope(vector.at[0], vector.at[1]);
    }
    if (!params_.hadamard) return 1.0F;
    hadamard(lanes_, vector);
    return kHadamardFactor;
  }

  // RoPE alone, on the lane's runs in the two scale blocks that it turns.
  KVSIEVE_HOST_DEVICE void rope(float (&low)[kRun], float (&high)[kRun]) const {
    if (lacks_rope_) return;
    if (params_.interleaved) {
      turn_neighbours(low, angles_[0]);
      turn_neighbours(high, angles_[1]);
      return;
    }
    KVSIEVE_UNROLL
    for (int i = 0; i < kRun; ++i) turn(low[i], high[i], &angles_[2 * i / kLoaded].at[2 * i % kLoaded]);
  }

 private:
  static constexpr int kLoaded = greater(kRun, 2);
  using Angles = Words<float, kLoaded>;

  [[nodiscard]] KVSIEVE_HOST_DEVICE unsigned floats_before(unsigned pair) const {
    return params_.is_planar ? pair : 2 * pair;
  }

  // One angle takes two loads and no branch, after which nothing would wait for them.
  KVSIEVE_HOST_DEVICE Angles load_angles(const float* first) const {
    if (kLoaded > 2 && !params_.is_planar) return load_as<Angles>(first);
    using Plane = Words<float, kLoaded / 2>;
    const auto cosines = load_as<Plane>(first);
    const auto sines = load_as<Plane>(first + (params_.is_planar ? kRopeValues / 2 : 1));
    Angles angles{};
    KVSIEVE_UNROLL
    for (int i = 0; i < kLoaded; ++i) angles.at[i] = (i % 2 == 0 ? cosines : sines).at[i / 2];
    return angles;
  }

  // `angle` points to a cosine and a sine.
  KVSIEVE_HOST_DEVICE static void turn(float& x, float& y, const float* angle) {
    const float turned_x = product(x, angle[0]) - product(y, angle[1]);
    y = product(y, angle[0]) + product(x, angle[1]);
    x = turned_x;
  }

  KVSIEVE_HOST_DEVICE void turn_neighbours(float (&run)[kRun], const Angles& angles) const {
    if constexpr (kRun == 1) {
      const float sine = lanes_.index % 2 != 0 ? angles.at[1] : -angles.at[1];
      run[0] = product(run[0], angles.at[0]) + product(exchange(lanes_, run[0], 1), sine);
    } else {
      KVSIEVE_UNROLL
      for (int i = 0; i < kRun; i += 2) turn(run[i], run[i + 1], &angles.at[i]);
    }
  }

  const Lanes& lanes_;
  const RotationParams& params_;
  bool lacks_rope_;
  const float* first_ = nullptr;
  const float* second_ = nullptr;
  Angles angles_[2]{};
};

}  // namespace kvsieve

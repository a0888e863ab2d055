// A query or a key, spread over the lanes that work on it together: 1 on a CPU, and 4 to 32 of a warp on a GPU.
//
// The 128 values form four scale blocks of 32, and a lane holds the same run of adjacent values in each scale block. So
// no lane idles during RoPE, and half-split pairs never cross lanes. Every sum has one order for any number of lanes,
// and no product is fused with an addition, so the results are the same bit for bit.
//
// A `Lanes` type has kCount, this lane's `index`, and three calls that all the lanes make together:
//   exchange(word, distance)   the word of lane index ^ distance
//   largest(word)              the largest unsigned word of any lane
//   await(addresses...)        waits until memory may be touched, and has these addresses ready by then
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "base/portability.h"
#include "formats/elements.h"
#include "formats/paged_cache.h"

namespace kvsieve {

inline constexpr int kScaleBlocks = 4;  // the sums and the Hadamard transform are written for so many
inline constexpr int kVectorDim = kScaleBlocks * kFp4ValuesPerScale;

template <class Lanes>
inline constexpr int kRunOf = kFp4ValuesPerScale / Lanes::kCount;

struct OneLane {
  static constexpr int kCount = 1;
  static constexpr int index = 0;

  static std::uint32_t exchange(std::uint32_t word, int /*distance*/) { return word; }
  static std::uint32_t largest(std::uint32_t word) { return word; }
  static void await(const auto*... /*addresses*/) {}
};

// Rounded on its own: the compiler may not fuse it with an addition.
KVSIEVE_HOST_DEVICE float product(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fmul_rn(a, b);
#else
  return a * b;
#endif
}

KVSIEVE_HOST_DEVICE float nearest_bfloat16(float value) {
  return widen<DType::kBFloat16>(round_to<DType::kBFloat16>(value));
}

template <class Lanes>
KVSIEVE_HOST_DEVICE float exchange(const Lanes& lanes, float value, int distance) {
  return std::bit_cast<float>(lanes.exchange(std::bit_cast<std::uint32_t>(value), distance));
}

// at[b][i] is value 32 * b + kRun * lane + i.
template <class Lanes>
struct LaneVector {
  static constexpr int kRun = kRunOf<Lanes>;
  float at[kScaleBlocks][kRun];

  // Calls visit(b, i) for each of this lane's values.
  template <class Visit>
  KVSIEVE_HOST_DEVICE static void for_each(const Visit& visit) {
    KVSIEVE_UNROLL
    for (int b = 0; b < kScaleBlocks; ++b) {
      KVSIEVE_UNROLL
      for (int i = 0; i < kRun; ++i) visit(b, i);
    }
  }

  KVSIEVE_HOST_DEVICE void round_to_bfloat16() {
    for_each([&](int b, int i) { at[b][i] = nearest_bfloat16(at[b][i]); });
  }
};

// A lane's part of 128 adjacent elements, as it was loaded.
template <DType kType, class Lanes>
struct RawVector {
  using Run = RawRun<kType, kRunOf<Lanes>>;
  Run at[kScaleBlocks]{};

  RawVector() = default;

  // From first_of().
  KVSIEVE_HOST_DEVICE explicit RawVector(const Element<kType>* first) {
    KVSIEVE_UNROLL
    for (int b = 0; b < kScaleBlocks; ++b) at[b] = load_as<Run>(first + std::ptrdiff_t{b} * kFp4ValuesPerScale);
  }

  // A lane's first element.
  KVSIEVE_HOST_DEVICE static const Element<kType>* first_of(const Lanes& lanes, const void* elements) {
    return static_cast<const Element<kType>*>(elements) + std::size_t{kRunOf<Lanes>} * lanes.index;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE LaneVector<Lanes> widened() const {
    LaneVector<Lanes> vector;
    LaneVector<Lanes>::for_each([&](int b, int i) { vector.at[b][i] = at[b][i]; });
    return vector;
  }
};

template <class Lanes>
KVSIEVE_HOST_DEVICE RawVector<DType::kFloat32, Lanes> load_floats(const Lanes& lanes, const float* floats) {
  using Floats = RawVector<DType::kFloat32, Lanes>;
  return Floats(Floats::first_of(lanes, floats));
}

// Writes a lane's runs of kCount scale blocks.
template <DType kType, int kCount, class Lanes>
KVSIEVE_HOST_DEVICE void store_runs(const Lanes& lanes, const float (&runs)[kCount][kRunOf<Lanes>], void* values,
                                    int count = kCount) {
  constexpr int kRun = kRunOf<Lanes>;
  KVSIEVE_UNROLL
  for (int b = 0; b < kCount; ++b) {
    Words<Element<kType>, kRun> run{};
    KVSIEVE_UNROLL
    for (int i = 0; i < kRun; ++i) run.at[i] = round_to<kType>(runs[b][i]);
    if (b < count) store_as(static_cast<Element<kType>*>(values) + (b * kFp4ValuesPerScale + kRun * lanes.index), run);
  }
}

// The mean of term(value), in every lane. It adds across the scale blocks, and then neighbours in a tree.
template <class Lanes, class Term>
KVSIEVE_HOST_DEVICE float mean_of(const Lanes& lanes, const LaneVector<Lanes>& vector, const Term& term) {
  constexpr int kRun = kRunOf<Lanes>;
  float sums[kRun];
  KVSIEVE_UNROLL
  for (int i = 0; i < kRun; ++i) {
    sums[i] = (term(vector.at[0][i]) + term(vector.at[1][i])) + (term(vector.at[2][i]) + term(vector.at[3][i]));
  }
  KVSIEVE_UNROLL
  for (int distance = 1; distance < kRun; distance *= 2) {
    KVSIEVE_UNROLL
    for (int i = 0; i < kRun; i += 2 * distance) sums[i] += sums[i + distance];
  }
  KVSIEVE_UNROLL
  for (int distance = 1; distance < Lanes::kCount; distance *= 2) sums[0] += exchange(lanes, sums[0], distance);
  return product(sums[0], 1.0F / kVectorDim);
}

// What RMSNorm multiplies 512 values by.
template <class Lanes>
KVSIEVE_HOST_DEVICE float rms_gain(const Lanes& lanes, const LaneVector<Lanes> (&vectors)[4], float eps) {
  float means[4];
  KVSIEVE_UNROLL
  for (int v = 0; v < 4; ++v) means[v] = mean_of(lanes, vectors[v], [](float value) { return product(value, value); });
  return 1.0F / std::sqrt(product((means[0] + means[1]) + (means[2] + means[3]), 0.25F) + eps);
}

}  // namespace kvsieve

// The checked arguments of rotate_heads, and its work on one head.
#pragma once

#include <cstdint>

#include "prepare/mla/token.h"

namespace kvsieve {

struct HeadParams {
  DType dtype = DType::kFloat32;
  RotationParams rotation;
  KeyPaging batch;  // without a table
  int count = 0;    // rows times heads
  Divisor num_heads;
  HeadValues heads;  // on CUDA, it and `out` are aligned to 16 bytes
  HeadValues out;
  bool inverse = false;
  float eps = 0;                           // 0 without a norm
  std::uint64_t* fault_address = nullptr;  // on a GPU

  // Whether the values that RoPE does not turn need no work.
  [[nodiscard]] bool only_turns() const { return eps == 0 && out.data == heads.data; }
};

// `index` counts the heads of all rows. Lanes that are there only to keep a warp whole pass false for `writes`.
template <DType kType, bool kOnlyTurns, class Lanes>
KVSIEVE_HOST_DEVICE void rotate_head(const Lanes& lanes, const HeadParams& params, int index, bool writes = true) {
  using Raw = RawVector<kType, Lanes>;
  constexpr std::ptrdiff_t kBytes = sizeof(Element<kType>);
  const int row = params.num_heads.quotient(index);
  const int head = index - row * params.num_heads;
  const char* const values = params.heads.at(row, head);
  char* const out = const_cast<char*>(params.out.at(row, head));  // NOLINT(*-const-cast)
  Rotator<Lanes> rotator(lanes, params.rotation);
  lanes.await(values, out);

  const RawIndex position = params.rotation.positions[row].load();
  const auto turn = [&](auto& low, auto& high) {
    rotator.load(position.below(params.rotation.num_positions) ? position.low : 0);
    if (params.inverse) rotator.invert();
    rotator.rope(low, high);
  };
  if constexpr (kOnlyTurns) {
    constexpr std::ptrdiff_t kOffset = (kLatentDim - kRopeDim) * kBytes;
    RopeValues<Lanes> last{};
    last.template load<kType>(lanes, values + kOffset);
    turn(last.at[0], last.at[1]);
    if (writes) store_runs<kType>(lanes, last.at, out + kOffset);
  } else {
    LaneVector<Lanes> vectors[kLatentVectors];
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v)
      vectors[v] = Raw(Raw::first_of(lanes, values + v * kBytes * kVectorDim)).widened();
    const float gain = params.eps > 0 ? rms_gain(lanes, vectors, params.eps) : 1.0F;
    KVSIEVE_UNROLL
    for (int v = 0; v < kLatentVectors; ++v) {
      auto& runs = vectors[v].at;
      LaneVector<Lanes>::for_each([&](int b, int i) { runs[b][i] = product(runs[b][i], gain); });
      if (v == kLatentVectors - 1) turn(runs[2], runs[3]);
      if (writes) store_runs<kType>(lanes, runs, out + v * kBytes * kVectorDim);
    }
  }
}

namespace gpu {
// There are rows, and the device is current.
void rotate_heads(HeadParams params, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

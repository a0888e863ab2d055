#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <numeric>

#include "host_support.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

using Pair = std::array<std::int32_t, 2>;

// One request of 8 tokens with a buffer of two entries. A token is one value: 100 plus its slot on the host.
class Swap : public testing::Test {
 protected:
  Swap() {
    std::iota(host_.begin(), host_.end(), std::uint16_t{100});
    reset_swap_state(state_);
  }

  Pair swap(Pair picks) {
    positions_ = picks;
    swap_in(contiguous(cache_.data(), DType::kBFloat16, {3, 1, 1}), inputs_, state_, outputs_);
    return slots_;
  }

  std::array<std::uint16_t, 8> host_{};
  std::array<std::uint16_t, 3> cache_{};
  Pair positions_{}, held_{}, slots_{}, sources_{};
  Pair pages_{1, 0};
  std::array<std::int32_t, 3> buffer_slots_{2, 0, 1};
  std::array<std::int16_t, 2> order_{};
  std::int64_t length_ = 8;
  SwapInputs inputs_{.host_cache = contiguous(host_.data(), DType::kBFloat16, {2, 4, 1}),
                     .positions = contiguous(positions_.data(), DType::kInt32, {1, 2}),
                     .seq_lens = contiguous(&length_, DType::kInt64, {1}),
                     .host_table = contiguous(pages_.data(), DType::kInt32, {1, 2}),
                     .buffer_slots = contiguous(buffer_slots_.data(), DType::kInt32, {1, 3})};
  SwapState state_{contiguous(held_.data(), DType::kInt32, {1, 2}), contiguous(order_.data(), DType::kInt16, {1, 2})};
  SwapOutputs outputs_{contiguous(slots_.data(), DType::kInt32, {1, 2}),
                       contiguous(sources_.data(), DType::kInt32, {1, 2})};
};

TEST_F(Swap, CopiesMissesOverTheLeastRecentlyUsed) {
  EXPECT_EQ(swap({1, 6}), (Pair{2, 0}));
  EXPECT_EQ(sources_, (Pair{5, 2}));
  EXPECT_EQ(swap({1, 7}), (Pair{2, 1}));  // a hit, and the newest token
  EXPECT_EQ(sources_, (Pair{-1, -1}));
  EXPECT_EQ(swap({-1, 3}), (Pair{-1, 0}));
  EXPECT_EQ(cache_, (std::array<std::uint16_t, 3>{107, 0, 105}));
}

TEST_F(Swap, NeedsBothOutputs) {
  outputs_.sources = {};
  EXPECT_EQ(message_of<TypeError>([&] { swap({1, 6}); }), "swap_in: out_sources is missing, expected a tensor");
  EXPECT_EQ(held_, (Pair{-1, -1}));
}

TEST_F(Swap, RemapsInPlace) {
  slots_ = {-1, 0};
  remap_slots(outputs_.slots, contiguous(buffer_slots_.data(), DType::kInt32, {3}), outputs_.slots);
  EXPECT_EQ(slots_, (Pair{-1, 2}));
}

}  // namespace
}  // namespace kvsieve

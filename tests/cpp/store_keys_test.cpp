#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "formats/key_scale.h"
#include "host_support.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

float scale_for(float amax, ScaleRounding rounding = ScaleRounding::kNone) {
  return key_scale(magnitude_bits(amax), rounding);
}

TEST(KeyScale, MapsTheLargestMagnitudeTo448) {
  EXPECT_EQ(scale_for(-896.0F), 2.0F);
  EXPECT_EQ(scale_for(0.0F), 1e-4F / 448.0F);
}

TEST(KeyScale, RoundsUpToAPowerOfTwoUnlessItIsOne) {
  EXPECT_EQ(scale_for(448.0F, ScaleRounding::kUpToPowerOfTwo), 1.0F);
  EXPECT_EQ(scale_for(448.0001F, ScaleRounding::kUpToPowerOfTwo), 2.0F);
  EXPECT_EQ(scale_for(0.0F, ScaleRounding::kUpToPowerOfTwo), 0x1p-22F);
}

TEST(KeyScale, KeepsInfinityAndNan) {
  for (const ScaleRounding rounding : {ScaleRounding::kNone, ScaleRounding::kUpToPowerOfTwo}) {
    EXPECT_TRUE(std::isinf(scale_for(std::numeric_limits<float>::infinity(), rounding)));
    EXPECT_TRUE(std::isnan(scale_for(float_from_bits(0xFFFFFFFFU), rounding)));
  }
}

// Two pages of two keys, and three keys whose largest value is 896.
class StoreKeys : public testing::Test {
 protected:
  void store(const std::array<std::int64_t, 3>& slots) {
    std::array<std::array<float, 128>, 3> keys{};
    keys.fill({896.0F, -2.0F});
    store_keys(contiguous(cache.data(), DType::kUInt8, {2, 2, 1, 132}),
               contiguous(keys.data(), DType::kFloat32, {3, 128}), contiguous(slots.data(), DType::kInt64, {3}));
  }

  std::vector<std::uint8_t> cache = std::vector<std::uint8_t>(528);
};

TEST_F(StoreKeys, WritesValuesThenScalesAndSkipsSlotsOutsideTheCache) {
  std::vector<std::uint8_t> expected = cache;
  const float scale = 2.0F;
  expected[264 + 128] = 0x7E;  // 448
  expected[264 + 129] = 0xB8;  // -1
  std::memcpy(&expected[264 + 256 + 4], &scale, sizeof scale);
  store({-1, 3, 1LL << 32});
  EXPECT_EQ(cache, expected);
}

TEST_F(StoreKeys, TheCheckSwitchRefusesAnySkippedSlotButMinusOne) {
  const ScopedSwitch check("KVSIEVE_CHECK", "1");
  const std::vector<std::uint8_t> before = cache;
  EXPECT_EQ(message_of([&] { store({0, -1, 4}); }),
            "store_keys: row 2: slots[2] is 4, expected -1 or one of the cache's 4 slots");
  EXPECT_EQ(cache, before);
}

}  // namespace
}  // namespace kvsieve

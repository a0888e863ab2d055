#include "cpu/simd.h"

#include <gtest/gtest.h>

#include <cstdlib>
#include <stdexcept>

namespace kvsieve {
namespace {

TEST(Simd, TheSwitchForcesASupportedLevelAndRefusesOthers) {
  for (const SimdLevel level : kSimdLevels) {
    setenv("KVSIEVE_CPU", name(level), 1);
    if (is_supported(level)) {
      EXPECT_EQ(simd_level(), level);
    } else {
      EXPECT_THROW(simd_level(), std::invalid_argument);
    }
  }
  setenv("KVSIEVE_CPU", "mmx", 1);
  EXPECT_THROW(simd_level(), std::invalid_argument);
  unsetenv("KVSIEVE_CPU");
  EXPECT_TRUE(is_supported(simd_level()));
}

}  // namespace
}  // namespace kvsieve

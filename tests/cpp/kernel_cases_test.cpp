// The cases of the dependent-launch tests are good calls. This needs no GPU.
#include "kernel_cases.h"

#include <gtest/gtest.h>

#include "host_support.h"

namespace kvsieve::cases {
namespace {

class KernelCase : public testing::TestWithParam<Case> {};

TEST_P(KernelCase, HasOnlyGoodValuesAndWrites) {
  const ScopedSwitch checked("KVSIEVE_CHECK", "1");
  std::vector<std::uint8_t> memory(Arena::kCapacity);
  Arena arena(memory.data(), {});
  const Call run = GetParam().make(arena);
  std::ranges::copy(arena.image(), memory.begin());
  run({});
  EXPECT_NE(std::equal(arena.image().begin(), arena.image().end(), memory.begin()), GetParam().writes);
}

INSTANTIATE_TEST_SUITE_P(, KernelCase, testing::ValuesIn(every_case()), testing::PrintToStringParamName());

}  // namespace
}  // namespace kvsieve::cases

#include "base/overlap.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <random>
#include <set>
#include <vector>

#include "base/checks.h"

namespace kvsieve {
namespace {

std::set<std::intptr_t> bytes_of(const Tensor& tensor) {
  std::set<std::intptr_t> bytes;
  const std::int64_t element = element_bytes(tensor.dtype);
  for (std::int64_t i = 0; i < tensor.shape[0] * tensor.shape[1] * tensor.shape[2] * element; ++i) {
    std::int64_t offset = i % element;
    std::int64_t rest = i / element;
    for (int dim = 0; dim < tensor.rank; rest /= tensor.shape[dim++]) {
      offset += rest % tensor.shape[dim] * tensor.strides[dim] * element;
    }
    bytes.insert(reinterpret_cast<std::intptr_t>(tensor.data) + offset);
  }
  return bytes;
}

TEST(Overlap, AgreesWithListingEveryByte) {
  std::vector<char> memory(1 << 14);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  const auto between = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  const auto draw = [&] {
    const DType dtype = std::vector{DType::kUInt8, DType::kInt16, DType::kFloat32, DType::kInt64}[between(0, 3)];
    Tensor tensor = contiguous(&memory[8000 + between(0, 100)], dtype, {between(0, 4), between(1, 4), between(1, 3)});
    for (int dim = 0; dim < tensor.rank; ++dim) tensor.strides[dim] = between(-5, 40);
    return tensor;
  };
  int overlapping = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    const Tensor a = draw();
    const Tensor b = draw();
    const std::set<std::intptr_t> own = bytes_of(a);
    const bool expected = std::ranges::any_of(bytes_of(b), [&](std::intptr_t byte) { return own.contains(byte); });
    ASSERT_EQ(overlap(a, b), expected) << "trial " << trial;
    overlapping += static_cast<int>(expected);
  }
  EXPECT_GT(overlapping, 500);
  EXPECT_LT(overlapping, 4500);
}

TEST(Overlap, TellsColumnsOfAHugeBufferApart) {
  std::vector<std::int32_t> memory(4096);
  Tensor left = contiguous(memory.data(), DType::kInt32, {std::int64_t{1} << 30, 2048});
  Tensor right = contiguous(&memory[2048], DType::kInt32, {std::int64_t{1} << 29, 2048});
  left.strides[0] = 4096;
  right.strides[0] = 8192;
  EXPECT_FALSE(overlap(left, right));
  right.data = &memory[2047];
  EXPECT_TRUE(overlap(left, right));
}

}  // namespace
}  // namespace kvsieve

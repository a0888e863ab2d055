#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <vector>

#include "host_support.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

constexpr int kWidth = 10;

// Requests of ten pages of 256 keys. Even and odd ones each have their first nine in common.
class Prefix : public testing::Test {
 protected:
  std::vector<std::int32_t> groups(int requests, std::int64_t page_size = 256) {
    table_.clear();
    for (int request = 0; request < requests; ++request) {
      for (int page = 0; page < kWidth; ++page) table_.push_back(page < 9 ? 2 * page + request % 2 : 100 + request);
    }
    const std::vector<std::int32_t> lengths(requests, kWidth * 256);
    std::vector<std::int32_t> out(2 * lengths.size(), -1);
    find_prefix_groups({.seq_lens = contiguous(lengths.data(), DType::kInt32, {requests}),
                        .block_table = contiguous(table_.data(), DType::kInt32, {requests, kWidth}),
                        .page_size = page_size},
                       contiguous(out.data(), DType::kInt32, {requests, 2}), {.num_threads = 3});
    return out;
  }

 private:
  std::vector<std::int32_t> table_;
};

TEST_F(Prefix, RequestsThatShareBecomeNeighbours) {
  EXPECT_EQ(groups(4), (std::vector<std::int32_t>{0, 0, 2, 2304, 1, 0, 3, 2304}));
}

TEST_F(Prefix, EveryWindowStartsAfresh) {
  const std::vector<std::int32_t> out = groups(3 * kPrefixWindow);
  for (const int first : {0, kPrefixWindow, 2 * kPrefixWindow}) {
    const auto entry = out.begin() + 2L * first;
    EXPECT_EQ((std::array{entry[0], entry[1], entry[2], entry[3]}), (std::array{first, 0, first + 2, 2304}));
  }
}

TEST_F(Prefix, APageSizeMustBeAPowerOfTwo) {
  EXPECT_EQ(message_of([&] { groups(2, 3); }),
            "find_prefix_groups: page_size is 3, expected a power of two from 1 to 256");
}

}  // namespace
}  // namespace kvsieve

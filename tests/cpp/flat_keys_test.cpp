// gather_keys and the flat calls through the public API, in each format and layout.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <limits>
#include <vector>

#include "formats/paged_cache.h"
#include "host_support.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

constexpr float kUnseen = -std::numeric_limits<float>::infinity();

struct Storage {
  const char* name;
  CacheFormat format;
  CacheLayout layout;
};

// One request of five keys on page 1, which score 3, 6, 1.5, 12 and 0 with the one head of each of two rows.
class FlatKeys : public testing::TestWithParam<Storage> {
 protected:
  FlatKeys() {
    const auto shape = cache_shape(2, 16, GetParam().format);
    const Tensor cache = contiguous(pages.data(), DType::kUInt8, {shape[0], shape[1], shape[2], shape[3]});
    const std::array<float, 5> scores{3, 6, 1.5F, 12, -3};
    const std::array<std::int32_t, 5> slots{16, 17, 18, 19, 20};
    std::array<std::array<float, kHeadDim>, 5> values{};
    for (std::size_t key = 0; key < values.size(); ++key) values[key].back() = scores[key];
    store_keys(cache, contiguous(values.data(), DType::kFloat32, {5, kHeadDim}),
               contiguous(slots.data(), DType::kInt32, {5}), ScaleRounding::kUpToPowerOfTwo, {}, GetParam().layout);

    const bool is_fp4 = GetParam().format == CacheFormat::kFp4;
    const std::int64_t bytes = shape[3] - kScaleBytes;
    const DType dtype = is_fp4 ? DType::kInt8 : DType::kFloat8E4M3;
    q[bytes - 1] = q[2 * bytes - 1] = is_fp4 ? 0x20 : 0x38;  // the last value is 1
    inputs.q = contiguous(q.data(), dtype, {2, 1, bytes});
    if (is_fp4) inputs.q_scales = contiguous(q_scales.data(), DType::kInt32, {2, 1});
    inputs.keys = contiguous(keys.data(), dtype, {6, bytes});
    inputs.scales = contiguous(scales.data(), is_fp4 ? DType::kInt32 : DType::kFloat32, {6});

    const std::int32_t page = 1;
    const std::array<std::int32_t, 2> key_indptr{0, 5};
    gather_keys({.cache = cache,
                 .block_table = contiguous(&page, DType::kInt32, {1, 1}),
                 .key_indptr = contiguous(key_indptr.data(), DType::kInt32, {2}),
                 .layout = GetParam().layout},
                inputs.keys, inputs.scales);
  }

  std::vector<std::int32_t> pick_two() {
    std::vector<std::int32_t> out(4, -7);
    index_topk_flat(inputs, 2, {.out = contiguous(out.data(), DType::kInt32, {2, 2})});
    return out;
  }

  std::vector<float> score(std::int64_t width) {
    std::vector<float> out(2 * width, -7);
    index_scores_flat(inputs, contiguous(out.data(), DType::kFloat32, {2, width}));
    return out;
  }

  alignas(4) std::array<std::uint8_t, std::size_t{32} * Fp8Key::kBytes> pages{};
  alignas(4) std::array<std::uint8_t, std::size_t{6} * kHeadDim> keys{};
  std::array<std::int32_t, 6> scales{};
  std::array<std::uint8_t, std::size_t{2} * kHeadDim> q{};
  std::array<std::int32_t, 2> q_scales{0x7F7F7F7F, 0x7F7F7F7F};
  std::array<float, 2> weights{1, 1};
  std::array<std::int64_t, 2> starts{0, 2};
  std::array<std::int32_t, 2> ends{5, 3};

  FlatIndexerInputs inputs{.weights = contiguous(weights.data(), DType::kFloat32, {2, 1}),
                           .starts = contiguous(starts.data(), DType::kInt64, {2}),
                           .ends = contiguous(ends.data(), DType::kInt32, {2})};
};

INSTANTIATE_TEST_SUITE_P(Storages, FlatKeys,
                         testing::Values(Storage{"fp8", CacheFormat::kFp8, CacheLayout::kPlain},
                                         Storage{"fp4", CacheFormat::kFp4, CacheLayout::kPlain},
                                         Storage{"preshuffled", CacheFormat::kFp8, CacheLayout::kPreshuffled}),
                         [](const auto& storage) { return storage.param.name; });

TEST_P(FlatKeys, PicksCountFromTheStartPlusTheOffset) {
  EXPECT_EQ(pick_two(), (std::vector{1, 3, 0, -1}));
  inputs.offsets = inputs.starts;
  EXPECT_EQ(pick_two(), (std::vector{1, 3, 2, -1}));
}

TEST_P(FlatKeys, ScoresAreByKeyOrWithAWidthByPosition) {
  EXPECT_EQ(score(6), (std::vector<float>{3, 6, 1.5F, 12, 0, kUnseen,  //
                                          kUnseen, kUnseen, 1.5F, kUnseen, kUnseen, kUnseen}));
  inputs.max_seq_len = 2;
  EXPECT_EQ(score(2), (std::vector<float>{3, 6, 1.5F, kUnseen}));
}

TEST_P(FlatKeys, AKeyOfNoRequestHasANanScaleAndIsNeverPicked) {
  EXPECT_EQ(scales.back(), -1);
  starts = {3, 3};
  ends = {6, 6};
  EXPECT_EQ(pick_two(), (std::vector{0, 1, 0, 1}));
}

TEST_P(FlatKeys, BoundsAreClampedUnlessTheCheckSwitchIsOn) {
  starts = {-(1LL << 40), 4};
  ends = {2, 3};
  EXPECT_EQ(pick_two(), (std::vector{0, 1, -1, -1}));
  const ScopedSwitch check("KVSIEVE_CHECK", "1");
  starts[0] = 0;
  EXPECT_EQ(message_of([&] { pick_two(); }), "index_topk_flat: row 1: ends[1] is 3, expected 4 to 6");
}

}  // namespace
}  // namespace kvsieve

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>

#include "host_support.h"
#include "indexer/arguments.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

// Two rows of 8 heads over a cache of 4 pages of 16 keys, with k = 3.
class IndexerArguments : public testing::Test {
 protected:
  static constexpr int kPageBytes = 16 * Fp8Key::kBytes;
  static constexpr std::int32_t kPoison = -7;

  IndexerArguments() { out.fill(kPoison); }

  IndexerParams params() { return check_inputs("call", inputs); }

  // What index_topk throws, having written nothing.
  std::string refusal() {
    const std::string message = message_of([&] { index_topk(inputs, 3, outputs); });
    EXPECT_TRUE(std::ranges::all_of(out, [](std::int32_t value) { return value == kPoison; }));
    return message;
  }

  // The checks read no tensor, so host memory can stand in for a GPU's.
  void pretend_cuda() {
    for (Tensor* tensor : {&inputs.q, &inputs.cache, &inputs.weights, &inputs.seq_lens, &inputs.block_table}) {
      tensor->device = {DeviceType::kCuda, 0};
    }
  }

  alignas(16) std::array<std::uint8_t, 2048> q{};
  alignas(16) std::array<std::uint8_t, std::size_t{4} * kPageBytes> cache{};
  std::array<float, 16> weights{};
  std::array<std::int32_t, 2> lengths{20, 2};
  std::array<std::int64_t, 4> table{0, 1, 2, 3};
  std::array<std::int32_t, 32> out{};

  IndexerInputs inputs{.q = contiguous(q.data(), DType::kFloat8E4M3, {2, 8, 128}),
                       .cache = contiguous(cache.data(), DType::kUInt8, {4, 16, 1, 132}),
                       .weights = contiguous(weights.data(), DType::kFloat32, {2, 8}),
                       .seq_lens = contiguous(lengths.data(), DType::kInt32, {2}),
                       .block_table = contiguous(table.data(), DType::kInt64, {2, 2})};
  TopkOutputs outputs{.out = contiguous(out.data(), DType::kInt32, {2, 3})};
};

TEST_F(IndexerArguments, AllAreOnOneDevice) {
  inputs.seq_lens.device = {DeviceType::kCuda, 1};
  EXPECT_EQ(refusal(), "index_topk: seq_lens is on device cuda:1, expected cpu to match q");
}

TEST_F(IndexerArguments, OnlyIndexTopkTakesCandidates) {
  inputs.candidates = inputs.block_table;
  const Tensor scores = contiguous(out.data(), DType::kFloat32, {2, 16});
  inputs.max_seq_len = 16;
  EXPECT_EQ(message_of([&] { index_scores(inputs, scores); }),
            "index_scores: got candidates, which only index_topk takes");
}

TEST_F(IndexerArguments, ANullPointerIsRefusedUnlessTheTensorIsEmpty) {
  inputs.block_table.data = nullptr;
  EXPECT_EQ(refusal(), "index_topk: block_table has shape [2, 2] but no memory");
  inputs.block_table.shape[1] = 0;
  EXPECT_EQ(params().max_length, 0);
}

TEST_F(IndexerArguments, TheQueryTellsTheFormatAndTheCacheMustMatchIt) {
  inputs.q.dtype = DType::kFloat8E4M3Fnuz;
  EXPECT_EQ(params().cache.format, KeyFormats::kId<Fp8FnuzKey>);
  inputs.q = contiguous(q.data(), DType::kInt8, {2, 8, 64});
  inputs.q_scales = contiguous(out.data(), DType::kInt32, {2, 8});
  EXPECT_EQ(refusal(),
            "index_topk: cache has shape [4, 16, 1, 132], expected keys of 68 bytes to match q, which is FP4");
  inputs.cache = contiguous(cache.data(), DType::kUInt8, {4, std::int64_t{16} * Fp4Key::kBytes});
  EXPECT_EQ(params().cache.format, KeyFormats::kId<Fp4Key>);
  EXPECT_EQ(params().cache.scales, &cache[1024]);
}

TEST_F(IndexerArguments, PagesMayBePaddedButNotOverlapOrLoseAlignment) {
  inputs.cache.strides[0] = kPageBytes + 4;
  EXPECT_EQ(params().cache.page_stride_bytes, kPageBytes + 4);
  inputs.cache.strides[0] = kPageBytes + 2;
  EXPECT_EQ(refusal(),
            "index_topk: cache has strides [2114, 132, 132, 1], expected a multiple of 4 bytes in dimension 0");
  inputs.cache.strides[0] = kPageBytes - 4;
  EXPECT_EQ(refusal(),
            "index_topk: cache has strides [2108, 132, 132, 1], expected a first stride of at least 2112 so that pages "
            "do not overlap");
}

TEST_F(IndexerArguments, EverySlotFitsAnInt32) {
  inputs.cache.shape[0] = (1 << 27) - 1;
  EXPECT_EQ(params().cache.num_pages, (1 << 27) - 1);
  inputs.cache.shape[0] = 1 << 27;
  EXPECT_EQ(refusal(), "index_topk: cache has shape [134217728, 16, 1, 132], expected at most 2147483647 slots in all");
}

TEST_F(IndexerArguments, DimensionsOfSizeOneMayHaveAnyStride) {
  pretend_cuda();
  inputs.q.shape = {1, 1, 128};
  inputs.q.strides = {3, 5, 1};
  inputs.cache.shape[0] = 1;
  inputs.cache.strides = {1, 132, 77, 1};
  inputs.weights.shape = {1, 1};
  inputs.seq_lens.shape[0] = 1;
  inputs.block_table.shape[0] = 1;
  const IndexerParams checked = params();
  EXPECT_EQ(checked.q_row_stride_bytes, 128);
  EXPECT_EQ(checked.q_head_stride_bytes, 128);
  EXPECT_EQ(checked.cache.page_stride_bytes, kPageBytes);
}

TEST_F(IndexerArguments, OnlyCudaNeedsAnAlignedQuery) {
  inputs.q.data = q.data() + 4;
  EXPECT_EQ(params().q, q.data() + 4);
  pretend_cuda();
  EXPECT_EQ(refusal(), "index_topk: q starts 4 bytes past a multiple of 16, expected an address aligned to 16 bytes");
  inputs.q.data = q.data();
  inputs.q.strides[1] = 136;
  EXPECT_EQ(refusal(), "index_topk: q has strides [1024, 136, 1], expected a multiple of 16 bytes in dimension 1");
}

TEST_F(IndexerArguments, TheCheckSwitchNamesTheRow) {
  const ScopedSwitch check("KVSIEVE_CHECK", "1");
  table[1] = 4;
  EXPECT_EQ(refusal(), "index_topk: row 0: block_table[0, 1] is 4, expected one of the cache's 4 pages");
  lengths = {16, 33};
  EXPECT_EQ(refusal(), "index_topk: row 1: seq_lens[1] is 33, expected 0 to 32");
}

}  // namespace
}  // namespace kvsieve

// The CPU indexer's scorer, at every SIMD level.
#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <numeric>
#include <random>
#include <vector>

#include "cpu/simd.h"
#include "formats/fp8.h"
#include "indexer/backends.h"

namespace kvsieve::cpu {
namespace {

constexpr int kDim = Fp8Key::kDim;

// A random row with a shuffled table line.
struct Batch {
  Batch(int length, int num_heads, int page_shift)
      : width(length),
        table(ceil_div(width, 1 << page_shift)),
        q(std::size_t{kDim} * num_heads),
        weights(num_heads),
        pages((table.size() * Fp8Key::kBytes) << page_shift, 0xFF) {
    params.num_rows = params.num_requests = 1;
    params.num_heads = num_heads;
    params.q = q.data();
    params.q_head_stride_bytes = kDim;
    params.weights = weights.data();
    params.weights_head_stride = 1;
    params.cache = {pages.data(), Fp8Key::kBytes << page_shift,        static_cast<int>(table.size()),
                    page_shift,   pages.data() + (kDim << page_shift), Fp8Key::kBytes << page_shift};
    params.seq_lens.data = &width;
    params.max_length = width;
    params.table.first.data = table.data();
    params.table.num_lines = params.num_rows;

    std::mt19937 random(num_heads);
    std::uniform_real_distribution<float> uniform(-1, 1);
    const auto byte = [&] { return static_cast<std::uint8_t>(random() % 0x7F | (random() & 0x80)); };
    std::iota(table.begin(), table.end(), 0);
    std::ranges::shuffle(table, random);
    std::ranges::generate(q, byte);
    std::ranges::generate(weights, [&] { return uniform(random); });
    for (int position = 0; position < width; ++position) {
      std::generate_n(key(position), kDim, byte);
      scale(position) = 1.5F + uniform(random);
    }
  }

  [[nodiscard]] int slot(int position) const { return params.table_line(0).slot(params.cache, position); }
  [[nodiscard]] std::uint8_t* key(int position) const { return params.cache.values(slot(position)); }
  [[nodiscard]] float& scale(int position) const { return *params.cache.scale(slot(position)); }

  [[nodiscard]] std::vector<float> scores() const {
    std::vector<float> out(width, 123.0F);
    index_scores(params, {{out.data(), width}, width, true}, {.num_threads = 1});
    return out;
  }

  int width;
  std::vector<int> table;
  std::vector<std::uint8_t> q;
  std::vector<float> weights;
  std::vector<std::uint8_t> pages;  // NaN where no key is stored
  IndexerParams params;
};

class CpuIndexer : public testing::TestWithParam<SimdLevel> {
  void SetUp() override {
    if (!is_supported(GetParam())) GTEST_SKIP() << "this processor lacks " << name(GetParam());
    setenv("KVSIEVE_CPU", name(GetParam()), 1);
  }
  void TearDown() override { unsetenv("KVSIEVE_CPU"); }
};

INSTANTIATE_TEST_SUITE_P(Levels, CpuIndexer, testing::ValuesIn(kSimdLevels),
                         [](const auto& level) { return name(level.param); });

TEST_P(CpuIndexer, ScoresMatchFloat64ForEveryHeadCountAndPageSize) {
  for (int num_heads = 1; num_heads <= 128; ++num_heads) {
    const Batch batch(37, num_heads, num_heads % 9);
    const std::vector<float> scores = batch.scores();
    for (int position = 0; position < batch.width; ++position) {
      double expected = 0;
      double magnitude = 0;
      for (int head = 0; head < num_heads; ++head) {
        double dot = 0;
        for (int i = 0; i < kDim; ++i) {
          const double product = e4m3_to_float(batch.q[head * kDim + i]) * e4m3_to_float(batch.key(position)[i]);
          dot += product;
          magnitude += std::abs(product * batch.weights[head]);
        }
        expected += batch.weights[head] * std::max(dot, 0.0);
      }
      ASSERT_NEAR(scores[position] / batch.scale(position), expected, 1e-6 * magnitude) << num_heads << " heads";
    }
  }
}

TEST_P(CpuIndexer, EveryByteDecodesExactlyAndTinyScoresSurvive) {
  constexpr float kScale = 0x1p-135F;
  Batch batch(256, 2, 6);
  batch.weights[0] = 1;  // relu(x) - relu(-x) = x
  batch.weights[1] = -1;
  std::fill_n(batch.q.begin(), kDim, float_to_e4m3(1));
  std::fill_n(batch.q.begin() + kDim, kDim, float_to_e4m3(-1));
  for (int byte = 0; byte < 256; ++byte) {
    std::fill_n(batch.key(byte), kDim, 0);
    batch.key(byte)[byte % kDim] = static_cast<std::uint8_t>(byte);
    batch.scale(byte) = kScale;
  }
  const std::vector<float> scores = batch.scores();
  for (int byte = 0; byte < 256; ++byte) {
    const float expected = kScale * e4m3_to_float(static_cast<std::uint8_t>(byte));
    EXPECT_TRUE(std::isnan(expected) ? std::isnan(scores[byte]) : scores[byte] == expected) << "byte " << byte;
  }
}

}  // namespace
}  // namespace kvsieve::cpu

#include "kvsieve/prepare.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <barrier>
#include <random>
#include <thread>
#include <vector>

#include "host_support.h"
#include "prepare/arguments.h"
#include "prepare/keys.h"
#include "prepare/queries.h"

namespace kvsieve {
namespace {

constexpr int kRows = 2;
constexpr int kPageSize = 16;

// Lanes as threads, so that a GPU's ways to share a vector run here.
template <int kLanes>
struct ThreadLanes {
  struct Shared {
    std::barrier<> barrier{kLanes};
    std::array<std::uint32_t, kLanes> words{};
  };

  static constexpr int kCount = kLanes;
  unsigned index;
  Shared* shared;

  [[nodiscard]] std::array<std::uint32_t, kLanes> gather(std::uint32_t word) const {
    shared->words[index] = word;
    shared->barrier.arrive_and_wait();
    const auto words = shared->words;
    shared->barrier.arrive_and_wait();
    return words;
  }
  [[nodiscard]] std::uint32_t exchange(std::uint32_t word, int distance) const {
    return gather(word)[index ^ distance];
  }
  [[nodiscard]] std::uint32_t largest(std::uint32_t word) const { return std::ranges::max(gather(word)); }
  static void await(const auto*... /*addresses*/) {}
};

// One request of two rows with one head, and all that a step writes.
struct Step {
  std::vector<std::uint16_t> values = std::vector<std::uint16_t>(std::size_t{kRows} * Fp8Key::kDim);
  std::vector<float> floats = std::vector<float>(std::size_t{kRows} * Fp8Key::kDim);
  std::array<std::int32_t, kRows> positions{1, 3};
  std::array<std::int32_t, kRows> pages{};

  std::vector<std::uint8_t> cache = std::vector<std::uint8_t>(std::size_t{kPageSize} * Fp8Key::kBytes);
  std::vector<std::uint8_t> q = std::vector<std::uint8_t>(std::size_t{kRows} * Fp8Key::kDim);
  std::array<std::int32_t, kRows> q_scales{};
  std::array<float, kRows> weights{};
  std::array<std::int32_t, kRows> seq_lens{};

  Tensor rows = contiguous(positions.data(), DType::kInt32, {kRows});
  Rotation rotation{contiguous(floats.data(), DType::kFloat32, {4, 32, 2})};
  QueryInputs queries{contiguous(values.data(), DType::kBFloat16, {kRows, 1, Fp8Key::kDim}),
                      contiguous(floats.data(), DType::kFloat32, {kRows, 1})};
  KeyInputs keys{.keys = contiguous(values.data(), DType::kBFloat16, {kRows, Fp8Key::kDim}),
                 .block_table = contiguous(pages.data(), DType::kInt32, {kRows, 1}),
                 .norm = {contiguous(floats.data(), DType::kFloat32, {Fp8Key::kDim}),
                          contiguous(&floats[Fp8Key::kDim], DType::kFloat32, {Fp8Key::kDim})}};
  PreparedQueries out{.weights = contiguous(weights.data(), DType::kFloat32, {kRows, 1}),
                      .seq_lens = contiguous(seq_lens.data(), DType::kInt32, {kRows})};

  // Bits 0 and 1 of `variant` choose the RoPE, and bit 2 FP4.
  explicit Step(int variant) {
    std::mt19937 random(variant);
    std::normal_distribution<float> normal;
    std::ranges::generate(values, [&] { return float_to_bfloat16(normal(random)); });
    std::ranges::generate(floats, [&] { return normal(random); });
    rotation.interleaved = (variant & 1) != 0;
    rotation.last = (variant & 2) != 0;
    const bool is_fp4 = (variant & 4) != 0;
    keys.cache = contiguous(cache.data(), DType::kUInt8, {1, kPageSize, is_fp4 ? Fp4Key::kBytes : Fp8Key::kBytes});
    keys.layout = variant == 1 ? CacheLayout::kPreshuffled : CacheLayout::kPlain;
    out.q = contiguous(q.data(), is_fp4 ? DType::kUInt8 : DType::kFloat8E4M3, {kRows, 1, is_fp4 ? 64 : 128});
    if (is_fp4) out.q_scales = contiguous(q_scales.data(), DType::kInt32, {kRows, 1});
  }

  void run() const { prepare_step(rows, rotation, queries, keys, out); }

  template <int kLanes>
  void run_on_lanes() const {
    const PrepareParams params = check_arguments({"test", rows, rotation, &queries, &out, &keys});
    typename ThreadLanes<kLanes>::Shared shared;
    std::array<std::jthread, kLanes> threads;
    for (unsigned lane = 0; lane < kLanes; ++lane) {
      threads[lane] = std::jthread([&params, lanes = ThreadLanes<kLanes>{lane, &shared}] {
        for (int row = 0; row < kRows; ++row) {
          prepare_query<DType::kBFloat16>(lanes, params, row);
          prepare_key<DType::kBFloat16>(lanes, params, row, [](int own) { return own; });
        }
      });
    }
  }
};

template <int kLanes>
void expect_the_bytes_of_one_lane() {
  for (int variant = 0; variant < 8; ++variant) {
    SCOPED_TRACE(testing::Message() << kLanes << " lanes, variant " << variant);
    Step one(variant);
    Step many(variant);
    one.run();
    many.run_on_lanes<kLanes>();
    EXPECT_EQ(many.cache, one.cache);
    EXPECT_EQ(many.q, one.q);
    EXPECT_EQ(many.q_scales, one.q_scales);
    EXPECT_EQ(many.weights, one.weights);
    EXPECT_EQ(many.seq_lens, one.seq_lens);
  }
}

TEST(Prepare, AnyNumberOfLanesWritesTheSameBytes) {
  expect_the_bytes_of_one_lane<4>();
  expect_the_bytes_of_one_lane<16>();
  expect_the_bytes_of_one_lane<32>();
}

TEST(Prepare, BadArgumentsAreNamed) {
  Step step(0);
  step.keys.block_table.strides[0] = std::int64_t{1} << 29;
  EXPECT_EQ(message_of([&] { step.run(); }),
            "prepare_step: block_table has a stride of 536870912 in dimension 0, expected less than 2 GiB");
  step.keys.keys = {};
  EXPECT_EQ(message_of<TypeError>([&] { prepare_keys(step.rows, step.rotation, step.keys); }),
            "prepare_keys: keys is missing, expected a tensor");
}

}  // namespace
}  // namespace kvsieve

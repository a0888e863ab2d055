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
#include "prepare/compressor.h"
#include "prepare/heads/head.h"
#include "prepare/keys.h"
#include "prepare/latents/latent.h"
#include "prepare/mla/store_checks.h"
#include "prepare/queries.h"
#include "prepare/row_checks.h"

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

// Calls work(lanes, row) for each row, on all the lanes at once.
template <int kLanes, class Work>
void on_lanes(const Work& work) {
  typename ThreadLanes<kLanes>::Shared shared;
  std::array<std::jthread, kLanes> threads;
  for (unsigned lane = 0; lane < kLanes; ++lane) {
    threads[lane] = std::jthread([&work, lanes = ThreadLanes<kLanes>{lane, &shared}] {
      for (int row = 0; row < kRows; ++row) work(lanes, row);
    });
  }
}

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

  // Bits 0 and 1 of `variant` choose the RoPE, bit 2 FP4, and bit 3 V4.1's options.
  explicit Step(int variant) {
    std::mt19937 random(variant);
    std::normal_distribution<float> normal;
    std::ranges::generate(values, [&] { return float_to_bfloat16(normal(random)); });
    std::ranges::generate(floats, [&] { return normal(random); });
    rotation.interleaved = (variant & 1) != 0;
    rotation.last = (variant & 2) != 0;
    rotation.v41_rounding = (variant & 8) != 0;
    rotation.hadamard = !rotation.v41_rounding;
    keys.tokens_per_key = queries.tokens_per_key = rotation.v41_rounding ? 2 : 1;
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
    on_lanes<kLanes>([&](const auto& lanes, int row) {
      prepare_query<DType::kBFloat16>(lanes, params, params.options, row);
      prepare_key<DType::kBFloat16>(lanes, params, params.options, row, [](int own) { return own; });
    });
  }
};

template <int kLanes>
void expect_the_bytes_of_one_lane() {
  for (int variant = 0; variant < 16; ++variant) {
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

// Two rows of one head as Qwen and MiniMax-M3 have them. Bit 0 of `variant` chooses bfloat16, bit 1 256 values, and
// bit 2 leaves RoPE out.
template <int kLanes>
std::vector<std::uint8_t> unscaled_bytes(int variant) {
  const Step step(variant);
  const DType dtype = (variant & 1) != 0 ? DType::kBFloat16 : DType::kFloat8E4M3;
  const int dim = (variant & 2) != 0 ? 256 : 128;
  std::vector<float> floats(step.floats);
  floats.insert(floats.end(), step.floats.rbegin(), step.floats.rend());
  constexpr std::size_t kCacheBytes = sizeof(std::uint16_t[4][256]);
  std::vector<std::uint8_t> bytes(2 * kCacheBytes);  // the cache, and then the queries

  const Rotation rotation{.table = (variant & 4) != 0 ? Tensor() : step.rotation.table, .hadamard = false};
  const Norm norm{.weight = contiguous(floats.data(), DType::kFloat32, {dim}), .unit_offset = true};
  const QueryInputs queries{.q = contiguous(floats.data(), DType::kFloat32, {kRows, 1, dim}), .norm = norm};
  const KeyInputs keys{.cache = contiguous(bytes.data(), dtype, {1, 4, dim}),
                       .keys = contiguous(floats.data(), DType::kFloat32, {kRows, dim}),
                       .block_table = step.keys.block_table,
                       .norm = norm};
  PreparedQueries out = step.out;
  out.q = contiguous(&bytes[kCacheBytes], dtype, {kRows, 1, dim});
  out.q_scales = {};
  if constexpr (kLanes == 1) {
    prepare_step(step.rows, rotation, queries, keys, out);
  } else {
    const PrepareParams params = check_arguments({"test", step.rows, rotation, &queries, &out, &keys});
    on_lanes<kLanes>([&](const auto& lanes, int row) {
      prepare_query<DType::kFloat32>(lanes, params, params.options, row);
      prepare_key<DType::kFloat32>(lanes, params, params.options, row, [](int own) { return own; });
    });
  }
  return bytes;
}

TEST(Prepare, AnyNumberOfLanesWritesTheSameUnscaledBytes) {
  for (int variant = 0; variant < 8; ++variant) {
    const std::vector<std::uint8_t> one = unscaled_bytes<1>(variant);
    EXPECT_NE(one, std::vector<std::uint8_t>(one.size()));
    EXPECT_EQ(unscaled_bytes<4>(variant), one) << variant;
    EXPECT_EQ(unscaled_bytes<16>(variant), one) << variant;
    EXPECT_EQ(unscaled_bytes<32>(variant), one) << variant;
  }
}

// One request completes a pool of 8 tokens, of which the first 6 are in its state.
std::vector<std::uint8_t> pooled_bytes(KeyPooling pooling, bool on_a_warp) {
  constexpr int kRatio = 8;
  constexpr int kWidth = 256;  // of a token, in both poolings
  const bool is_gated = pooling == KeyPooling::kGated;
  const int dim = is_gated ? 128 : 256;
  std::vector<float> floats(std::size_t{kRatio} * kWidth);
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal;
  std::ranges::generate(floats, [&] { return normal(random); });
  std::vector<float> state(floats.size());
  std::vector<std::uint8_t> cache(sizeof(std::uint16_t[kWidth]));
  std::array<std::int32_t, kRatio> positions{0, 1, 2, 3, 4, 5, 6, 7};
  std::array<std::int32_t, 2> bounds{0, 6};

  const auto parameter = [&](std::initializer_list<std::int64_t> shape) {
    return contiguous(floats.data(), DType::kFloat32, shape);
  };
  const Rotation rotation{.hadamard = is_gated};
  KeyInputs keys{.cache = contiguous(cache.data(), DType::kBFloat16, {1, 1, dim}),
                 .keys = parameter({6, kWidth}),
                 .block_table = contiguous(positions.data(), DType::kInt32, {1, 1}),
                 .q_indptr = contiguous(bounds.data(), DType::kInt32, {2}),
                 .norm = {parameter({dim}), is_gated ? parameter({dim}) : Tensor()},
                 .compressor = Compressor{is_gated ? parameter({kRatio, dim}) : Tensor(),
                                          contiguous(state.data(), DType::kFloat32, {1, kRatio, kWidth})},
                 .tokens_per_key = kRatio,
                 .pooling = pooling};
  prepare_keys(contiguous(positions.data(), DType::kInt32, {6}), rotation, keys);

  bounds[1] = 2;
  keys.keys = contiguous(&floats[std::size_t{6} * kWidth], DType::kFloat32, {2, kWidth});
  const Tensor rows = contiguous(&positions[6], DType::kInt32, {2});
  if (!on_a_warp) {
    prepare_keys(rows, rotation, keys);
    return cache;
  }
  const PrepareParams params = check_arguments({"test", rows, rotation, nullptr, nullptr, &keys});
  std::array<float, kWidth> pooled{};
  on_lanes<32>([&](const auto& lanes, int row) {
    CompressorTask<DType::kFloat32, kGivenPooling, TaskKind::kEdge> task(params.compressor_inputs(), 0);
    task.locate([](int) { return 0; });
    if (row == 0) {
      for (int channel = static_cast<int>(lanes.index); channel < dim; channel += 32) {
        pooled[channel] = task.pool(channel, task.load_bias(channel), [&](int at) { return task.measure(lanes, at); });
      }
      return lanes.shared->barrier.arrive_and_wait();
    }
    const CachePlace place(params.keys, params.options, task.key().exists, task.key().table_line, task.key().index);
    transform_pooled(lanes, params.keys, params.options, Normaliser(lanes, params.keys.norm, params.options),
                     Rotator(lanes, params.rotation, true), pooled.data())
        .write(place.values(), place.scale());
  });
  return cache;
}

TEST(Prepare, AWarpPoolsAsOneLaneDoes) {
  for (const KeyPooling pooling : {KeyPooling::kGated, KeyPooling::kMean}) {
    const std::vector<std::uint8_t> one = pooled_bytes(pooling, false);
    EXPECT_NE(one, std::vector<std::uint8_t>(one.size()));
    EXPECT_EQ(pooled_bytes(pooling, true), one);
  }
}

// Two rows of 512 values, which serve as heads and as tokens.
struct WideRows {
  std::vector<float> floats = std::vector<float>(std::size_t{kRows} * kLatentDim);
  std::vector<float> results = std::vector<float>(floats.size());
  std::array<std::int32_t, kRows> places{1, 3};
  Tensor positions = contiguous(places.data(), DType::kInt32, {kRows});
  Tensor table = contiguous(floats.data(), DType::kFloat32, {4, 32, 2});

  WideRows() {
    std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed)
    std::normal_distribution<float> normal;
    std::ranges::generate(floats, [&] { return normal(random); });
  }
};

template <int kLanes, bool kOnlyTurns>
void expect_the_heads_of_one_lane() {
  WideRows rows;
  std::vector<float> many = rows.results = rows.floats;
  const Tensor heads = contiguous(rows.results.data(), DType::kFloat32, {kRows, 1, kLatentDim});
  HeadInputs inputs{.heads = heads, .table = rows.table, .inverse = true};
  if (!kOnlyTurns) inputs.eps = 1;
  rotate_heads(rows.positions, inputs, heads);

  const Tensor own = contiguous(many.data(), DType::kFloat32, {kRows, 1, kLatentDim});
  const Argument values("test", "heads", own);
  const HeadParams params{.rotation = check_rotation(values, rows.positions, "table", {rows.table, true}),
                          .batch = {},
                          .num_heads = 1,
                          .heads = head_values(values),
                          .out = head_values(values),
                          .inverse = true,
                          .eps = kOnlyTurns ? 0 : 1};
  on_lanes<kLanes>([&](const auto& lanes, int row) { rotate_head<DType::kFloat32, kOnlyTurns>(lanes, params, row); });
  EXPECT_EQ(many, rows.results);
  EXPECT_NE(many, rows.floats);
}

TEST(Prepare, AGpusLanesTurnHeadsAsOneDoes) {
  expect_the_heads_of_one_lane<4, true>();
  expect_the_heads_of_one_lane<8, false>();
}

TEST(Prepare, AWarpStoresLatentsAsOneLaneDoes) {
  using enum MlaCacheFormat;
  for (const MlaCacheFormat format : {kV4, kV41, kV41Fp4, kV41New, kV41Fp4New}) {
    WideRows rows;
    Tensor cache = mla_cache_view(1, kPageSize, format);
    std::vector<std::uint8_t> bytes(cache.strides[0]);
    cache.data = bytes.data();
    const Tensor tokens = contiguous(rows.floats.data(), DType::kFloat32, {kRows, kLatentDim});
    const Tensor weight = contiguous(rows.floats.data(), DType::kFloat32, {kLatentDim});
    prepare_latents(rows.positions,
                    {.cache = cache,
                     .tokens = tokens,
                     .slots = rows.positions,
                     .norm_weight = weight,
                     .table = rows.table,
                     .v41_rounding = true,
                     .format = format},
                    contiguous(rows.results.data(), DType::kFloat32, {kRows, kLatentDim}));

    std::vector<std::uint8_t> many_bytes(bytes.size());
    std::vector<float> many(rows.results.size());
    cache.data = many_bytes.data();
    LatentParams params;
    check_token_store(
        Argument("test", "tokens", tokens), rows.positions,
        {.cache = cache, .slots = rows.positions, .norm_weight = weight, .table = rows.table, .format = format},
        params);
    params.latent = {static_cast<const char*>(tokens.data), sizeof(float[kLatentDim])};
    params.out = reinterpret_cast<char*>(many.data());
    params.out_dtype = DType::kFloat32;
    params.v41_rounding = true;
    on_lanes<32>([&](const auto& lanes, int row) {
      prepare_latent_row<DType::kFloat32, 1>(lanes, params, row, [](int own) { return own; });
    });
    EXPECT_EQ(many_bytes, bytes) << static_cast<int>(format);
    EXPECT_EQ(many, rows.results);
  }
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

#include "kvsieve/attention.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <random>
#include <vector>

#include "attention/arguments.h"
#include "attention/cpu/paged_keys.h"
#include "attention/sparse_arguments.h"
#include "formats/fp8.h"
#include "host_support.h"
#include "kvsieve/mla_cache.h"

#define KVSIEVE_TARGET
#include "attention/cpu/lane_attender.h"

namespace kvsieve {
namespace {

using Bits = std::vector<std::uint16_t>;
using Ints = std::vector<std::int32_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr int kKeyDim = kLatentDim + kRopeDim;

Tensor view(const Ints& values) { return contiguous(values.data(), DType::kInt32, {std::ssize(values)}); }

// One request of three causal rows, whose pages lie in reverse, and a row of padding.
struct Problem {
  static constexpr int kRows = 4;
  static constexpr int kHeads = 7;
  static constexpr int kPageSize = 5;
  static constexpr int kPages = 200;
  static constexpr int kLength = 998;
  static constexpr double kScale = 0.1;

  explicit Problem(DType type) : dtype(type) {
    std::mt19937 generator(1);  // NOLINT(bugprone-random-generator-seed)
    std::normal_distribution<float> normal;
    const auto draw = [&] { return (dtype == DType::kFloat16 ? float_to_half : float_to_bfloat16)(normal(generator)); };
    std::ranges::generate(queries, draw);
    std::ranges::generate(keys, draw);
    for (int page = kPages - 1; page >= 0; --page) pages.push_back(page);
  }

  [[nodiscard]] double value(std::uint16_t bits) const {
    return dtype == DType::kFloat16 ? half_to_float(bits) : bfloat16_to_float(bits);
  }

  // Some of the values of each vector.
  [[nodiscard]] Tensor columns(const Bits& vectors, int outer, int inner, int first, int count) const {
    Tensor tensor = contiguous(vectors.data() + first, dtype, {outer, inner, kKeyDim});
    tensor.shape[2] = count;
    return tensor;
  }

  [[nodiscard]] AttentionInputs inputs() const {
    return {.q_nope = columns(queries, kRows, kHeads, 0, kLatentDim),
            .q_pe = columns(queries, kRows, kHeads, kLatentDim, kRopeDim),
            .ckv = columns(keys, kPages, kPageSize, 0, kLatentDim),
            .kpe = columns(keys, kPages, kPageSize, kLatentDim, kRopeDim),
            .q_indptr = view(q_indptr),
            .kv_indptr = view(kv_indptr),
            .kv_indices = view(pages),
            .kv_lens = view(lengths),
            .sm_scale = kScale};
  }

  AttentionOutputs outputs() {
    return {contiguous(out.data(), dtype, {kRows, kHeads, kLatentDim}),
            contiguous(lse.data(), DType::kFloat32, {kRows, kHeads})};
  }

  // Against the formula in float64.
  void expect_right(int query) const {
    std::vector<double> sums(kLatentDim);
    double total = 0;
    for (int position = 0; position < kLength - 2 + query / kHeads; ++position) {
      const int key = (pages[position / kPageSize] * kPageSize + position % kPageSize) * kKeyDim;
      double dot = 0;
      for (int i = 0; i < kKeyDim; ++i) dot += value(queries[query * kKeyDim + i]) * value(keys[key + i]);
      const double weight = std::exp(kScale * dot);
      for (int i = 0; i < kLatentDim; ++i) sums[i] += weight * value(keys[key + i]);
      total += weight;
    }
    ASSERT_NEAR(lse[query], std::log2(total), 1e-4) << "query " << query;
    const double half_step = dtype == DType::kFloat16 ? 0x1p-11 : 0x1p-8;
    for (int i = 0; i < kLatentDim; ++i) {
      const double expected = sums[i] / total;
      ASSERT_NEAR(value(out[query * kLatentDim + i]), expected, half_step * std::abs(expected) + 2e-5) << query;
    }
  }

  DType dtype;
  Bits queries = Bits(kRows * kHeads * kKeyDim);
  Bits keys = Bits(kPages * kPageSize * kKeyDim);
  Ints q_indptr{0, 3};
  Ints kv_indptr{0, kPages};
  Ints lengths{kLength};
  Ints pages;
  Bits out = Bits(kRows * kHeads * kLatentDim, 0xFFFF);
  std::vector<float> lse = std::vector<float>(kRows * kHeads);
};

// AVX-512's block of sums, on any processor.
struct TallBlocks {
  using Vector [[gnu::vector_size(16)]] = float;
  static constexpr int kVectorsAtOnce = 1;
  static constexpr int kLinesAtOnce = 12;

  template <float (*kToFloat)(std::uint16_t)>
  static Vector widen(const std::uint16_t* bits) {
    return Vector{kToFloat(bits[0]), kToFloat(bits[1]), kToFloat(bits[2]), kToFloat(bits[3])};
  }
  static Vector from_half(const std::uint16_t* bits) { return widen<half_to_float>(bits); }
  static Vector from_bfloat16(const std::uint16_t* bits) { return widen<bfloat16_to_float>(bits); }
  static Vector multiply_add(Vector lanes, float value, Vector sums) { return sums + lanes * value; }
};

TEST(Attention, TheSharedLoopTakesAnyBlockOfSums) {
  Problem problem(DType::kBFloat16);
  const AttentionParams params = check_attention("test", problem.inputs(), problem.outputs());
  const cpu::QueryTile tile{.request = 0, .first_query = 5, .num_queries = 14, .length = Problem::kLength};
  const cpu::PagedKeys keys(params);
  const auto attender = cpu::make_lane_attender<TallBlocks>(params, keys, tile);
  std::vector<cpu::SoftmaxState> states(2);
  states[0].clear();
  for (int segment = 0; segment < tile.num_segments(); ++segment) {
    attender->attend(segment, states[1]);
    states[0].join(states[1]);
  }
  states[0].write(params, tile);
  for (int query = 5; query < 19; ++query) problem.expect_right(query);
}

TEST(Attention, EveryRowIsInOneRequest) {
  Problem problem(DType::kBFloat16);
  problem.q_indptr = {1, 3};
  problem.lengths = {1'000'000};
  const AttentionParams params = check_attention("test", problem.inputs(), problem.outputs());
  const auto summary = [&](int index) {
    const AttentionRequest request = params.request(index);
    return Ints{request.first_row, request.num_rows, request.length};
  };
  EXPECT_EQ(summary(-1), (Ints{0, 1, 0}));
  EXPECT_EQ(summary(0), (Ints{1, 2, 1000}));
  EXPECT_EQ(summary(1), (Ints{3, 1, 0}));
  EXPECT_EQ(params.visible(params.request(0), 1), 999);
}

TEST(Attention, RefusesWhatOnlyACppCallerCanLeaveOut) {
  Problem problem(DType::kBFloat16);
  EXPECT_EQ(message_of<TypeError>([&] { mla_attention(problem.inputs(), {.out = problem.outputs().out}); }),
            "mla_attention: lse is missing, expected a tensor");
  AttentionInputs inputs = problem.inputs();
  inputs.sm_scale = AttentionInputs{}.sm_scale;
  EXPECT_TRUE(
      message_of([&] { mla_attention(inputs, problem.outputs()); }).starts_with("mla_attention: sm_scale is 0"));
  EXPECT_EQ(problem.out.front(), 0xFFFF);
  EXPECT_EQ(attention_workspace_bytes(Device{}), 0);
}

TEST(Attention, CudaVectorsMustBeAligned) {
  Problem problem(DType::kFloat16);
  AttentionInputs in = problem.inputs();
  AttentionOutputs out = problem.outputs();
  for (Tensor* tensor : {&in.q_nope, &in.q_pe, &in.ckv, &in.kpe, &in.q_indptr, &in.kv_indptr, &in.kv_indices,
                         &in.kv_lens, &out.out, &out.lse}) {
    tensor->device.type = DeviceType::kCuda;  // the checks read no memory
  }
  const auto check = [&] { return check_attention("test", in, out); };
  in.kpe.strides[1] = 72;
  EXPECT_EQ(check().keys.rope.inner_stride, 72);
  in.kpe.strides[1] = 68;
  EXPECT_EQ(message_of(check), "test: kpe has strides [2880, 68, 1], expected a multiple of 16 bytes in dimension 1");
  in.q_pe.data = problem.queries.data() + 4;
  EXPECT_EQ(message_of(check),
            "test: q_pe starts 8 bytes past a multiple of 16, expected an address aligned to 16 bytes");
}

// Three pages of five V4 tokens, and one query that attends to slot 7.
struct PackedProblem {
  PackedProblem() { cache.data = memory.data(); }

  [[nodiscard]] SparseAttentionInputs inputs() const {
    return {.q_nope = contiguous(query.data(), DType::kBFloat16, {1, 1, kLatentDim}),
            .keys = {.ckv = cache, .slots = contiguous(slots.data(), DType::kInt32, {1, 1})},
            .sm_scale = 1.0};
  }

  SparseAttentionOutputs outputs() {
    return {.out = contiguous(out.data(), DType::kBFloat16, {1, 1, kLatentDim}),
            .lse = contiguous(&lse, DType::kFloat32, {1, 1})};
  }

  Tensor cache = mla_cache_view(3, 5, MlaCacheFormat::kV4);
  std::vector<std::uint8_t> memory = std::vector<std::uint8_t>(cache.shape[0] * cache.strides[0]);
  Ints slots{7};
  Bits query = Bits(kLatentDim);
  Bits out = Bits(kLatentDim);
  float lse = 1;
};

TEST(SparseAttention, CudaPagesMustBeAligned) {
  PackedProblem problem;
  SparseAttentionInputs in = problem.inputs();
  SparseAttentionOutputs out = problem.outputs();
  for (Tensor* tensor : {&in.q_nope, &in.keys.ckv, &in.keys.slots, &out.out, &out.lse}) {
    tensor->device.type = DeviceType::kCuda;  // the checks read no memory
  }
  const auto check = [&] { return check_sparse_attention("test", in, out); };
  const TokenCache cache = check().lists[0].cache;
  EXPECT_EQ(static_cast<const void*>(cache.rest.at(1, 2)), &problem.memory[6 * 576 + 5 * 576 + 2 * 8]);
  in.keys.ckv.strides[0] = 5 * 584;
  EXPECT_EQ(message_of(check),
            "test: ckv has strides [2920, 584, 584, 1], expected a multiple of 16 bytes in dimension 0");
}

// `infinity` is the code that follows the largest finite one.
void expect_rounds_to_nearest_even(float (*widen)(std::uint16_t), std::uint16_t (*to_bits)(float), int infinity) {
  for (std::uint16_t code = 0; code + 1 < infinity; ++code) {
    const float middle = widen(code) + (widen(code + 1) - widen(code)) / 2;
    ASSERT_EQ(to_bits(widen(code)), code);
    ASSERT_EQ(to_bits(-widen(code)), code | 0x8000);
    ASSERT_EQ(to_bits(std::nextafter(middle, 0.0F)), code);
    ASSERT_EQ(to_bits(middle), code + code % 2);
    ASSERT_EQ(to_bits(std::nextafter(middle, kInfinity)), code + 1);
  }
  EXPECT_EQ(to_bits(std::numeric_limits<float>::max()), infinity);
  EXPECT_EQ(to_bits(kInfinity), infinity);
  EXPECT_TRUE(std::isnan(widen(to_bits(std::bit_cast<float>(0x7F800001U)))));
  EXPECT_TRUE(std::isnan(widen(to_bits(std::bit_cast<float>(0xFFFFFFFFU)))));
}

TEST(SixteenBitFloats, RoundToNearestEven) {
  expect_rounds_to_nearest_even(half_to_float, float_to_half, 0x7C00);
  expect_rounds_to_nearest_even(bfloat16_to_float, float_to_bfloat16, 0x7F80);
}

}  // namespace
}  // namespace kvsieve

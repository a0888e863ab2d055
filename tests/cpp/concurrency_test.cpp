// Every CPU call that uses threads, on inputs that make several tasks and from several callers at once. The results
// must be those of one thread, and under ThreadSanitizer there must be no report.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <functional>
#include <latch>
#include <list>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "base/checks.h"
#include "cpu/simd.h"
#include "formats/fp8.h"
#include "host_support.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve {
namespace {

constexpr int kCallers = 3;
constexpr int kThreads = 4;
constexpr int kHeads = 2;
constexpr int kPageSize = 64;
constexpr int kPages = 144;
constexpr int kSlots = kPages * kPageSize;
constexpr double kScale = 0.07;

using Shape = std::initializer_list<std::int64_t>;

// Owns the tensors that it makes. Each is an allocation of its own, whose ends AddressSanitizer knows.
// NOLINTNEXTLINE(bugprone-random-generator-seed): every caller must draw the same values
class Memory {
 public:
  Tensor zeros(DType dtype, Shape shape) {
    const auto count = std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{});
    return contiguous(buffers_.emplace_back(count * element_bytes(dtype)).data(), dtype, shape);
  }

  // Of values from -1 to 1.
  Tensor floats(DType dtype, Shape shape) {
    const auto draw = [&] { return static_cast<float>(random_() % 2001) / 1000 - 1; };
    if (dtype == DType::kFloat32) return generated<float>(dtype, shape, draw);
    if (dtype == DType::kBFloat16) {
      return generated<std::uint16_t>(dtype, shape, [&] { return float_to_bfloat16(draw()); });
    }
    return generated<std::uint8_t>(dtype, shape, [&] { return random_() & 0xB7; });
  }

  Tensor ints(const std::vector<std::int32_t>& values) {
    return generated<std::int32_t>(DType::kInt32, {std::ssize(values)}, [&, i = 0]() mutable { return values[i++]; });
  }

  Tensor ints_below(int bound, Shape shape) {
    return generated<std::int32_t>(DType::kInt32, shape, [&] { return random_() % bound; });
  }

  // first, first + 1 and so on, starting again after `period` elements.
  Tensor counting(Shape shape, int period = kMaxSlots, int first = 0) {
    return generated<std::int32_t>(DType::kInt32, shape, [&, i = 0]() mutable { return first + i++ % period; });
  }

  bool operator==(const Memory& other) const { return buffers_ == other.buffers_; }

 private:
  template <class T, class Next>
  Tensor generated(DType dtype, Shape shape, Next next) {
    const Tensor tensor = zeros(dtype, shape);
    std::generate_n(static_cast<T*>(tensor.data), buffers_.back().size() / sizeof(T), next);
    return tensor;
  }

  std::list<std::vector<std::uint8_t>> buffers_;
  std::minstd_rand random_;
};

// `call` reads inputs that all callers share, and takes what it writes from the memory that it is given.
void expect_the_results_of_one_thread(const std::function<void(Memory&, const Context&)>& call) {
  Memory expected;
  call(expected, {.num_threads = 1});

  std::array<Memory, kCallers> results;
  std::latch start(kCallers);
  std::vector<std::jthread> callers;
  callers.reserve(kCallers);
  for (Memory& result : results) {
    callers.emplace_back([&] {
      start.arrive_and_wait();
      call(result, {.num_threads = kThreads});
    });
  }
  callers.clear();
  for (const Memory& result : results) EXPECT_TRUE(result == expected);
}

void expect_the_same_at_every_level(const std::function<void(Memory&, const Context&)>& call) {
  for (const SimdLevel level : kSimdLevels) {
    if (!is_supported(level)) continue;
    SCOPED_TRACE(name(level));
    const ScopedSwitch forced("KVSIEVE_CPU", name(level));
    expect_the_results_of_one_thread(call);
  }
}

class Concurrency : public testing::Test {
 protected:
  Tensor filled_cache() {
    const Tensor cache = in_.zeros(DType::kUInt8, {kPages, kPageSize, 132});
    store_keys(cache, in_.floats(DType::kBFloat16, {kSlots, 128}), in_.counting({kSlots}));
    return cache;
  }

  // Rows that are cut into pieces, of which the second is short for kIndexerK; and rows that are not.
  IndexerInputs indexer_inputs() {
    return {.q = in_.floats(DType::kFloat8E4M3, {4, kHeads, 128}),
            .cache = filled_cache(),
            .weights = in_.floats(DType::kFloat32, {4, kHeads}),
            .seq_lens = in_.ints({3000, kIndexerK, 0, 70}),
            .block_table = in_.ints_below(kPages, {2, 50}),
            .q_indptr = in_.ints({0, 3, 4})};
  }

  FlatIndexerInputs flat_inputs() {
    return {.q = in_.floats(DType::kFloat8E4M3, {3, kHeads, 128}),
            .keys = in_.floats(DType::kFloat8E4M3, {3000, 128}),
            .scales = in_.floats(DType::kFloat32, {3000}),
            .weights = in_.floats(DType::kFloat32, {3, kHeads}),
            .starts = in_.ints({0, 500, 7}),
            .ends = in_.ints({3000, 500 + kIndexerK, 9})};
  }

  Rotation rotation() { return {in_.floats(DType::kFloat32, {2048, 32, 2})}; }

  static constexpr int kIndexerK = 1000;
  Memory in_;
};

TEST_F(Concurrency, IndexTopk) {
  const IndexerInputs inputs = indexer_inputs();
  expect_the_same_at_every_level([&](Memory& out, const Context& context) {
    const auto picks = [&](DType dtype) { return out.zeros(dtype, {4, kIndexerK}); };
    index_topk(inputs, kIndexerK, {picks(DType::kInt32), picks(DType::kInt32), picks(DType::kFloat32)}, context);
  });
}

TEST_F(Concurrency, IndexTopkPooled) {
  const IndexerInputs inputs = indexer_inputs();
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    index_topk_pooled(inputs, 100, {.pool_size = 4}, out.zeros(DType::kInt32, {4, 403}), context);
  });
}

TEST_F(Concurrency, IndexScores) {
  const IndexerInputs inputs = indexer_inputs();
  expect_the_same_at_every_level([&](Memory& out, const Context& context) {
    index_scores(inputs, out.zeros(DType::kFloat32, {4, 3200}), true, context);
  });
}

TEST_F(Concurrency, IndexTopkFlat) {
  const FlatIndexerInputs inputs = flat_inputs();
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    index_topk_flat(inputs, kIndexerK, {out.zeros(DType::kInt32, {3, kIndexerK})}, context);
  });
}

TEST_F(Concurrency, IndexScoresFlat) {
  const FlatIndexerInputs inputs = flat_inputs();
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    index_scores_flat(inputs, out.zeros(DType::kFloat32, {3, 3000}), true, context);
  });
}

TEST_F(Concurrency, FindPrefixGroups) {
  constexpr int kRequests = 6 * kPrefixWindow + 5;
  const PrefixInputs inputs{in_.ints_below(8 * kPageSize, {kRequests}), in_.ints_below(2, {kRequests, 8}), kPageSize};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    find_prefix_groups(inputs, out.zeros(DType::kInt32, {kRequests, 2}), context);
  });
}

TEST_F(Concurrency, Topk) {
  const SelectionInputs inputs{.scores = in_.floats(DType::kBFloat16, {4, 200'000}),
                               .lengths = in_.ints({200'000, 9, 70'000, 5000})};
  expect_the_same_at_every_level([&](Memory& out, const Context& context) {
    topk(inputs, 500, {out.zeros(DType::kInt32, {4, 500}), out.zeros(DType::kInt32, {4, 500})}, context);
  });
}

TEST_F(Concurrency, Minimax) {
  const MinimaxInputs inputs{in_.floats(DType::kFloat32, {4, 3, 20'000}), in_.ints({80'000, 9, 30'000}), 4};
  const MinimaxPaging paging{in_.counting({2, 80'000}), in_.ints({1, 0, 1}), 2};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    minimax_decode_topk(inputs, 16, out.zeros(DType::kInt32, {4, 3, 16}), context);
    minimax_decode_topk_page_table(inputs, paging, 16,
                                   {out.zeros(DType::kInt32, {12, 32}), out.zeros(DType::kInt32, {12})}, context);
  });
}

// The first two requests are split into segments, and the third has several whole tiles.
TEST_F(Concurrency, DenseAttention) {
  const AttentionInputs inputs{.q_nope = in_.floats(DType::kBFloat16, {22, kHeads, kLatentDim}),
                               .q_pe = in_.floats(DType::kBFloat16, {22, kHeads, kRopeDim}),
                               .ckv = in_.floats(DType::kBFloat16, {4, kPageSize, kLatentDim}),
                               .kpe = in_.floats(DType::kBFloat16, {4, kPageSize, kRopeDim}),
                               .q_indptr = in_.ints({0, 1, 2, 21}),
                               .kv_indices = in_.ints_below(4, {3, 7}),
                               .kv_lens = in_.ints({400, 390, 20}),
                               .sm_scale = kScale};
  expect_the_same_at_every_level([&](Memory& out, const Context& context) {
    mla_attention(inputs,
                  {out.zeros(DType::kBFloat16, {22, kHeads, kLatentDim}), out.zeros(DType::kFloat32, {22, kHeads})},
                  context);
  });
}

TEST_F(Concurrency, SparseAttention) {
  const Tensor cache = in_.zeros(DType::kUInt8, {4, kPageSize, 584});
  store_mla_tokens(cache, in_.floats(DType::kFloat32, {256, kLatentDim}), {}, in_.counting({256}));
  const SparseAttentionInputs inputs{
      .q_nope = in_.floats(DType::kBFloat16, {5, kHeads, kLatentDim}),
      .keys = {.ckv = cache, .slots = in_.ints_below(256, {5, 400}), .slot_counts = in_.ints({400, 9, 390, 0, 30})},
      .extra = {.ckv = cache, .slots = in_.ints_below(256, {5, 3})},
      .sink = in_.floats(DType::kFloat32, {kHeads}),
      .sm_scale = kScale};
  expect_the_same_at_every_level([&](Memory& out, const Context& context) {
    const auto statistic = [&] { return out.zeros(DType::kFloat32, {5, kHeads}); };
    sparse_mla_attention(inputs, {out.zeros(DType::kBFloat16, {5, kHeads, kLatentDim}), statistic(), statistic()},
                         context);
  });
}

TEST_F(Concurrency, MergeStates) {
  const MergeInputs inputs{in_.floats(DType::kBFloat16, {100, 3, kHeads, kLatentDim}),
                           in_.floats(DType::kFloat32, {100, 3, kHeads})};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    merge_states(inputs,
                 {out.zeros(DType::kBFloat16, {100, kHeads, kLatentDim}), out.zeros(DType::kFloat32, {100, kHeads})},
                 context);
  });
}

// Of 1,500 keys whose slots start at 7, so that tasks meet inside a page.
TEST_F(Concurrency, StoreKeys) {
  const Tensor keys = in_.floats(DType::kFloat32, {1500, 128});
  const Tensor slots = in_.counting({1500}, kMaxSlots, 7);
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    const auto store = [&](int key_bytes, CacheLayout layout) {
      store_keys(out.zeros(DType::kUInt8, {24, kPageSize, key_bytes}), keys, slots, {}, context, layout);
    };
    store(132, CacheLayout::kPlain);
    store(132, CacheLayout::kPreshuffled);
    store(68, CacheLayout::kPlain);
  });
}

TEST_F(Concurrency, StoreMlaTokens) {
  const Tensor ckv = in_.floats(DType::kBFloat16, {800, kLatentDim});
  const Tensor kpe = in_.floats(DType::kBFloat16, {800, kRopeDim});
  const Tensor slots = in_.counting({800}, kMaxSlots, 7);
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    store_mla_tokens(out.zeros(DType::kUInt8, {13, kPageSize, 656}), ckv, kpe, slots, {}, context);
    store_mla_tokens(out.zeros(DType::kUInt8, {13, kPageSize, 584}), ckv, {}, slots, {}, context);
  });
}

TEST_F(Concurrency, GatherKeys) {
  const GatherInputs inputs{filled_cache(), in_.ints_below(kPages, {2, 300}), in_.ints({0, 19'000, 29'000})};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    gather_keys(inputs, out.zeros(DType::kFloat8E4M3, {30'000, 128}), out.zeros(DType::kFloat32, {30'000}), context);
  });
}

TEST_F(Concurrency, ReadPages) {
  const Tensor cache = in_.zeros(DType::kUInt8, {kPages, kPageSize, 132});
  const Tensor pages = in_.ints_below(kPages, {5000});
  expect_the_results_of_one_thread([&](Memory& /*out*/, const Context& context) { read_pages(cache, pages, context); });
}

TEST_F(Concurrency, PrepareStep) {
  constexpr int kRows = 900;
  const Tensor positions = in_.counting({kRows}, kRows / 2, 3);
  const Rotation rope = rotation();
  const QueryInputs queries{in_.floats(DType::kBFloat16, {kRows, kHeads, 128}),
                            in_.floats(DType::kFloat32, {kRows, kHeads})};
  const KeyInputs shared_keys{.keys = in_.floats(DType::kBFloat16, {kRows, 128}),
                              .block_table = in_.counting({2, 8}),
                              .q_indptr = in_.ints({0, kRows / 2, kRows}),
                              .norm = {in_.floats(DType::kFloat32, {128})}};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    KeyInputs keys = shared_keys;
    keys.cache = out.zeros(DType::kUInt8, {16, kPageSize, 132});
    prepare_step(positions, rope, queries, keys,
                 {.q = out.zeros(DType::kFloat8E4M3, {kRows, kHeads, 128}),
                  .weights = out.zeros(DType::kFloat32, {kRows, kHeads}),
                  .seq_lens = out.zeros(DType::kInt32, {kRows})},
                 context);
  });
}

// The tasks of a request read and write one line of the state, which its rows go round more than once.
TEST_F(Concurrency, CompressKeys) {
  constexpr int kRequests = 150;
  constexpr int kRowsEach = 13;
  std::vector<std::int32_t> bounds{0};
  std::vector<std::int32_t> places;
  for (int request = 0; request < kRequests; ++request) {
    for (int row = 0; row <= request % kRowsEach; ++row) places.push_back(row);
    bounds.push_back(static_cast<std::int32_t>(places.size()));
  }
  const Tensor positions = in_.ints(places);
  const Rotation rope = rotation();
  const Tensor bias = in_.floats(DType::kFloat32, {kCompressionRatio, 256});
  const KeyInputs shared_keys{.keys = in_.floats(DType::kBFloat16, {std::ssize(places), 512}),
                              .block_table = in_.counting({kRequests, 1}),
                              .q_indptr = in_.ints(bounds),
                              .norm = {in_.floats(DType::kFloat32, {128})}};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    KeyInputs keys = shared_keys;
    keys.cache = out.zeros(DType::kUInt8, {kRequests, kPageSize, 68});
    keys.compressor = Compressor{bias, out.floats(DType::kBFloat16, {kRequests, 8, 512})};
    prepare_keys(positions, rope, keys, context);
  });
}

TEST_F(Concurrency, PrepareLatents) {
  constexpr int kRequests = 150;
  constexpr int kRowsEach = 7;
  constexpr int kRows = kRequests * kRowsEach;
  std::vector<std::int32_t> bounds;
  for (int row = 0; row <= kRows; row += kRowsEach) bounds.push_back(row);
  const Tensor positions = in_.counting({kRows}, kRowsEach);
  const LatentInputs shared{.tokens = in_.floats(DType::kBFloat16, {kRows, 1024}),
                            .block_table = in_.counting({kRequests, 1}),
                            .q_indptr = in_.ints(bounds),
                            .table = rotation().table,
                            .tokens_per_key = 2};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    LatentInputs inputs = shared;
    inputs.cache = out.zeros(DType::kBFloat16, {kRequests, 3, 512});
    inputs.compressor = Compressor{.state = out.zeros(DType::kBFloat16, {kRequests, 3, 1024})};
    prepare_latents(positions, inputs, out.zeros(DType::kBFloat16, {kRows, 512}), context);
  });
}

TEST_F(Concurrency, RotateHeads) {
  const HeadInputs inputs{
      .heads = in_.floats(DType::kBFloat16, {100, 16, 512}), .table = rotation().table, .eps = 1e-6};
  const Tensor positions = in_.counting({100});
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    rotate_heads(positions, inputs, out.zeros(DType::kBFloat16, {100, 16, 512}), context);
  });
}

TEST_F(Concurrency, WindowSlots) {
  const WindowInputs inputs{.block_table = in_.counting({1000, 16})};
  const Tensor positions = in_.counting({1000});
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    window_slots(positions, inputs, {out.zeros(DType::kInt32, {1000, 128})}, context);
  });
}

TEST_F(Concurrency, ScaleWeights) {
  const Tensor weights = in_.floats(DType::kBFloat16, {1000, 64});
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    scale_weights(weights, kScale, weights, out.zeros(DType::kFloat32, {1000, 64}), context);
  });
}

// The last row names the line of the first, which makes it padding.
TEST_F(Concurrency, SwapIn) {
  constexpr int kEntries = 1024;
  const std::array steps{in_.ints_below(kSlots, {7, kEntries}), in_.ints_below(kSlots, {7, kEntries})};
  const SwapInputs shared_inputs{.host_cache = in_.floats(DType::kBFloat16, {kPages, kPageSize, 8}),
                                 .positions = {},
                                 .seq_lens = in_.ints({kSlots, 500, kSlots, 0, kSlots, 5000, kSlots}),
                                 .host_table = in_.ints_below(kPages, {6, kPages}),
                                 .buffer_slots = in_.counting({6, kEntries + 1}),
                                 .table_rows = in_.counting({7}, 6)};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    const Tensor cache = out.zeros(DType::kBFloat16, {6, kEntries + 1, 8});
    const SwapState state{out.zeros(DType::kInt32, {6, kEntries}), out.zeros(DType::kInt16, {6, kEntries})};
    reset_swap_state(state, {}, 0, context);
    SwapInputs inputs = shared_inputs;
    for (const Tensor& positions : steps) {
      inputs.positions = positions;
      swap_in(cache, inputs, state, {out.zeros(DType::kInt32, {7, kEntries}), out.zeros(DType::kInt32, {7, kEntries})},
              context);
    }
  });
}

TEST_F(Concurrency, CopyMlaTokens) {
  const Tensor source = in_.floats(DType::kUInt8, {4, kPageSize, 584});
  const Tensor slots = in_.counting({kSlots - 7}, kMaxSlots, 7);
  const Tensor source_slots = in_.ints_below(256, {kSlots - 7});
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    copy_mla_tokens(out.zeros(DType::kUInt8, {kPages, kPageSize, 584}), source, slots, source_slots, context);
  });
}

TEST_F(Concurrency, RemapSlots) {
  const Tensor mapping = in_.ints_below(kSlots, {kSlots});
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    const Tensor slots = out.ints_below(kSlots, {100, 2048});
    remap_slots(slots, mapping, slots, context);
  });
}

TEST_F(Concurrency, MergeCandidates) {
  constexpr int kRows = 40;
  constexpr int kPicks = 512;
  const RankCandidates candidates{.positions = in_.counting({4, kRows, kPicks}, kPicks),
                                  .scores = in_.floats(DType::kFloat32, {4, kRows, kPicks}),
                                  .lengths = in_.counting({4, kRows}, 1, kPicks),
                                  .slots = in_.counting({kRows, kPicks}),
                                  .rank = 2,
                                  .interleave = 1};
  expect_the_results_of_one_thread([&](Memory& out, const Context& context) {
    const auto picks = [&](DType dtype) { return out.zeros(dtype, {kRows, kPicks}); };
    merge_candidates(
        candidates,
        {picks(DType::kInt32), out.zeros(DType::kInt32, {kRows}), picks(DType::kInt32), picks(DType::kFloat32)},
        context);
  });
}

}  // namespace
}  // namespace kvsieve

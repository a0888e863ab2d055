// A small call for each kernel, with all of its tensors in one block of memory.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <initializer_list>
#include <numeric>
#include <ostream>
#include <random>
#include <stdexcept>
#include <vector>

#include "kvsieve/kvsieve.h"

namespace kvsieve::cases {

using Shape = std::initializer_list<std::int64_t>;
using Call = std::function<void(const Context&)>;
using enum DType;

// Hands out tensors in `memory`, and keeps on the host the image that they are to start with.
class Arena {
 public:
  static constexpr std::size_t kCapacity = std::size_t{40} << 20;

  Arena(std::uint8_t* memory, Device device) : memory_(memory), device_(device) {}

  [[nodiscard]] const std::vector<std::uint8_t>& image() const { return image_; }

  Tensor floats(Shape shape) {
    return add<float>(kFloat32, shape, [&](int) { return normal_(random_); });
  }
  Tensor halves(Shape shape) {
    return add<std::uint16_t>(kBFloat16, shape,
                              [&](int) { return std::bit_cast<std::uint32_t>(normal_(random_)) >> 16; });
  }
  // From 0x30 on they are moderate as FP8 values and as parts of floats, and from 0x78 on as FP4 values and scales.
  Tensor bytes(DType dtype, Shape shape, unsigned first = 0x30) {
    return add<std::uint8_t>(dtype, shape, [&](int) { return first + random_() % 16; });
  }
  // first, first + step, ..., and from the start again after `period` of them.
  Tensor ints(Shape shape, int first, int step = 0, int period = 1 << 30) {
    return add<std::int32_t>(kInt32, shape, [&](int i) { return first + i % period * step; });
  }
  Tensor entries(Shape shape, int period) {
    return add<std::int16_t>(kInt16, shape, [&](int i) { return i % period; });
  }
  Tensor output(Shape shape, DType dtype = kInt32) {
    if (dtype == kInt32 || dtype == kFloat32) return add<std::uint32_t>(dtype, shape, [](int) { return 0xf5f5f5f5; });
    if (dtype == kBFloat16) return add<std::uint16_t>(dtype, shape, [](int) { return 0xf5f5; });
    return add<std::uint8_t>(dtype, shape, [](int) { return 0xf5; });
  }

 private:
  template <class T, class Value>
  Tensor add(DType dtype, Shape shape, Value value) {
    const auto count = static_cast<int>(std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies()));
    const std::size_t start = image_.size();
    image_.resize(start + (count * sizeof(T) + 255) / 256 * 256);
    if (image_.size() > kCapacity) throw std::length_error("the arena is full");
    for (int i = 0; i < count; ++i) {
      const auto element = static_cast<T>(value(i));
      std::memcpy(&image_[start + i * sizeof(T)], &element, sizeof(T));
    }
    return contiguous(memory_ + start, dtype, shape, device_);
  }

  std::uint8_t* memory_;
  Device device_;
  std::vector<std::uint8_t> image_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed)
  std::normal_distribution<float> normal_;
};

// The call of `function` on these arguments and a context.
template <class Function, class... Args>
Call call(Function function, Args... args) {
  return [=](const Context& context) { function(args..., context); };
}

// One request. Its table is wide, so that a GPU plans for long rows.
inline IndexerInputs paged(Arena& a, int rows, int length, bool is_fp4) {
  const int pages = length / 64;
  return {.q = is_fp4 ? a.bytes(kUInt8, {rows, 8, 64}, 0x78) : a.bytes(kFloat8E4M3, {rows, 8, 128}),
          .cache = is_fp4 ? a.bytes(kUInt8, {pages, 64, 68}, 0x78) : a.bytes(kUInt8, {pages, 64, 132}),
          .weights = a.floats({rows, 8}),
          .seq_lens = a.ints({rows}, length - rows + 1, 1),
          .block_table = a.ints({1, 1024}, pages - 1, -1),
          .q_indptr = rows > 1 ? a.ints({2}, 0, rows) : Tensor{},
          .q_scales = is_fp4 ? a.ints({rows, 8}, 0x7e7f8081) : Tensor{}};
}

inline Call pick(Arena& a, int rows, int length, bool is_fp4 = false) {
  return call(index_topk, paged(a, rows, length, is_fp4), 512,
              TopkOutputs{a.output({rows, 512}), {}, a.output({rows, 512}, kFloat32)});
}

inline Call choose_blocks(Arena& a, bool is_fp4) {
  return call(index_topk, paged(a, 8, 8192, is_fp4), 512,
              TopkOutputs{.out = a.output({8, 512}), .out_candidates = a.output({8, 100})});
}

inline Call pick_among_blocks(Arena& a) {
  IndexerInputs inputs = paged(a, 2, 8192, false);
  inputs.candidates = a.ints({2, 300}, 1023, -3, 250);
  return call(index_topk, inputs, 512, TopkOutputs{a.output({2, 512}), a.output({2, 512})});
}

inline IndexerInputs unscaled(Arena& a, int rows) {
  IndexerInputs inputs = paged(a, rows, 2048, false);
  inputs.q = a.halves({rows, 8, 128});
  inputs.cache = a.halves({32, 64, 128});
  return inputs;
}

inline Call pick_head_blocks(Arena& a, int block_size) {
  IndexerInputs inputs = unscaled(a, 10);
  inputs.weights = {};
  return call(index_topk_blocks, inputs, 4, block_size, a.output({10, 8, 4}));
}

inline Call pick_pools_for_few_heads(Arena& a) {
  IndexerInputs inputs = unscaled(a, 10);
  inputs.q = a.halves({10, 4, 128});
  inputs.weights = {};
  return call(index_topk_pooled, inputs, 64, Pooling{.pool_size = 4}, a.output({10, 259}));
}

inline Call pick_unscaled(Arena& a, int rows) {
  return call(index_topk, unscaled(a, rows), 512, TopkOutputs{a.output({rows, 512})});
}

inline Call pick_keeping(Arena& a) {
  IndexerInputs inputs = paged(a, 3, 8192, false);
  inputs.keep = {16, 100};
  return call(index_topk, inputs, 512, TopkOutputs{a.output({3, 512}), {}, a.output({3, 512}, kFloat32)});
}

inline Call pick_pools(Arena& a) {
  return call(index_topk_pooled, paged(a, 3, 8192, false), 512, Pooling{4, a.ints({1, 128}, 500, -1)},
              a.output({3, 2051}));
}

inline Call score(Arena& a, int rows) {
  return call(index_scores, paged(a, rows, 2048, false), a.output({rows, 65536}, kFloat32), true);
}

inline Call pick_flat(Arena& a) {
  const FlatIndexerInputs inputs{.q = a.bytes(kFloat8E4M3, {40, 8, 128}),
                                 .keys = a.bytes(kFloat8E4M3, {32768, 128}),
                                 .scales = a.floats({32768}),
                                 .weights = a.floats({40, 8}),
                                 .starts = a.ints({40}, 64),
                                 .ends = a.ints({40}, 2000, 1),
                                 .offsets = a.ints({40}, 7)};
  return call(index_topk_flat, inputs, 512, FlatTopkOutputs{a.output({40, 512})});
}

// Long requests with equal pages take many steps to put in order, so the second kernel could overtake the first.
inline Call prefix_order(Arena& a) {
  return call(find_prefix_groups, PrefixInputs{a.ints({4}, 1 << 22, -999), a.ints({4, 16384}, 1, 1, 16384), 256},
              a.output({4, 2}));
}

inline Call select(Arena& a, int width, int k, bool has_starts = false) {
  const SelectionInputs inputs{.scores = a.floats({2, width}),
                               .lengths = a.ints({2}, width - 20),
                               .starts = has_starts ? a.ints({2}, 16) : Tensor{},
                               .block_table = a.ints({2, width / 64 + 1}, 3, 1),
                               .page_size = 64};
  return call(topk, inputs, k, SelectionOutputs{a.output({2, k})});
}

// A few rows of many keys are split, and leave SMs free on which the merge could start early.
inline Call attend_sparsely(Arena& a, int rows, int heads, int k, bool is_packed, bool has_counts = false) {
  const SparseAttentionInputs inputs{.q_nope = a.halves({rows, heads, 512}),
                                     .q_pe = a.halves({rows, heads, 64}),
                                     .keys = {.ckv = is_packed ? a.bytes(kUInt8, {8, 64, 656}) : a.halves({8, 64, 512}),
                                              .kpe = is_packed ? Tensor{} : a.halves({8, 64, 64}),
                                              .slots = a.ints({rows, k}, 1, 1, 511),
                                              .slot_counts = has_counts ? a.ints({rows}, k - 9) : Tensor{}},
                                     .sink = a.floats({heads}),
                                     .sm_scale = 0.07};
  return call(sparse_mla_attention, inputs,
              SparseAttentionOutputs{a.output({rows, heads, 512}, kBFloat16), a.output({rows, heads}, kFloat32)});
}

inline Call attend_to_v41(Arena& a, int rows) {
  const SparseAttentionInputs inputs{.q_nope = a.halves({rows, 8, 512}),
                                     .keys = {.ckv = a.bytes(kUInt8, {8, 64, 288}),
                                              .slots = a.ints({rows, 300}, 1, 1, 511),
                                              .format = MlaCacheFormat::kV41Fp4New},
                                     .sm_scale = 0.07};
  return call(sparse_mla_attention, inputs,
              SparseAttentionOutputs{a.output({rows, 8, 512}, kBFloat16), a.output({rows, 8}, kFloat32)});
}

inline Call attend_to_blocks(Arena& a) {
  return call(block_sparse_attention,
              GqaInputs{.q = a.halves({256, 4, 128}),
                        .keys = a.halves({4, 128, 1, 128}),
                        .values = a.halves({4, 128, 1, 128}),
                        .sm_scale = 0.09},
              PickedBlocks{.blocks = a.ints({256, 2}, 0, 1, 3),
                           .block_size = 128,
                           .seq_lens = a.ints({256}, 257, 1),
                           .block_table = a.ints({1, 4}, 0, 1),
                           .q_indptr = a.ints({2}, 0, 256)},
              AttentionOutputs{a.output({256, 4, 128}, kBFloat16), a.output({256, 4}, kFloat32)});
}

inline Call attend_to_heads(Arena& a) {
  return call(sparse_attention,
              GqaInputs{.q = a.halves({2, 8, 128}),
                        .keys = a.halves({8, 64, 2, 128}),
                        .values = a.halves({8, 64, 2, 128}),
                        .sm_scale = 0.09},
              PickedSlots{.slots = a.ints({2, 300}, 1, 1, 511)},
              AttentionOutputs{a.output({2, 8, 128}, kBFloat16), a.output({2, 8}, kFloat32)});
}

inline Call attend_densely(Arena& a, int rows, int length) {
  const AttentionInputs inputs{.q_nope = a.halves({rows, 16, 512}),
                               .q_pe = a.halves({rows, 16, 64}),
                               .ckv = a.halves({8, 64, 512}),
                               .kpe = a.halves({8, 64, 64}),
                               .q_indptr = a.ints({2}, 0, rows),
                               .kv_indices = a.ints({1, 32}, 1, 1, 7),
                               .kv_lens = a.ints({1}, length),
                               .sm_scale = 0.07};
  return call(mla_attention, inputs,
              AttentionOutputs{a.output({rows, 16, 512}, kBFloat16), a.output({rows, 16}, kFloat32)});
}

inline Call merge(Arena& a) {
  return call(merge_states, MergeInputs{a.floats({2, 3, 4, 16}), a.floats({2, 3, 4})},
              AttentionOutputs{a.output({2, 4, 16}, kFloat32), a.output({2, 4}, kFloat32)});
}

inline Call merge_ranks(Arena& a) {
  return call(
      merge_candidates,
      RankCandidates{a.ints({2, 3, 16}, 0, 2, 16), a.floats({2, 3, 16}), a.ints({2, 3}, 40), a.ints({3, 16}, 100, 1)},
      MergedPicks{a.output({3, 16}), a.output({3}), a.output({3, 16})});
}

inline Call store_indexer_keys(Arena& a) {
  return [cache = a.output({1, 64, 132}, kUInt8), keys = a.floats({4, 128}), slots = a.ints({4}, 1, 1)](
             const Context& context) { store_keys(cache, keys, slots, ScaleRounding::kNone, context); };
}

inline Call gather_indexer_keys(Arena& a) {
  return call(gather_keys, GatherInputs{a.bytes(kUInt8, {3, 64, 132}), a.ints({1, 2}, 1, 1), a.ints({2}, 0, 100)},
              a.output({100, 128}, kFloat8E4M3), a.output({100}, kFloat32));
}

inline Call store_tokens(Arena& a) {
  return [cache = a.output({1, 8, 656}, kUInt8), ckv = a.floats({4, 512}), kpe = a.floats({4, 64}),
          slots = a.ints({4}, 1, 1)](const Context& context) {
    store_mla_tokens(cache, ckv, kpe, slots, ScaleRounding::kNone, context);
  };
}

inline Call gather_tokens(Arena& a) {
  return [cache = a.bytes(kUInt8, {1, 8, 656}), slots = a.ints({4}, 1, 1), out = a.output({4, 576}, kBFloat16)](
             const Context& context) { gather_mla_tokens(cache, slots, out, context); };
}

inline Call prepare(Arena& a, bool compresses) {
  KeyInputs keys{.cache = a.output({2, 64, 132}, kUInt8),
                 .keys = a.floats({8, compresses ? 512 : 128}),
                 .block_table = a.ints({1, 1}, 1),
                 .q_indptr = a.ints({2}, 0, 8),
                 .norm = {a.floats({128})}};
  if (compresses) keys.compressor = Compressor{a.floats({4, 256}), a.floats({1, 8, 512})};
  const QueryInputs queries{
      .q = a.floats({8, 4, 128}), .weights = a.floats({8, 4}), .tokens_per_key = compresses ? kCompressionRatio : 1};
  return call(prepare_step, a.ints({8}, 0, 1), Rotation{a.floats({8, 32, 2})}, queries, keys,
              PreparedQueries{a.output({8, 4, 128}, kFloat8E4M3), {}, a.output({8, 4}, kFloat32), a.output({8})});
}

inline Call prepare_v41(Arena& a) {
  const KeyInputs keys{.cache = a.output({2, 64, 68}, kUInt8),
                       .keys = a.halves({8, 128}),
                       .block_table = a.ints({1, 1}, 1),
                       .q_indptr = a.ints({2}, 0, 8),
                       .norm = {a.floats({128})},
                       .tokens_per_key = 2};
  return call(
      prepare_step, a.ints({8}, 0, 1), Rotation{.table = a.floats({8, 32, 2}), .hadamard = false, .v41_rounding = true},
      QueryInputs{.q = a.halves({8, 4, 128}), .weights = a.floats({8, 4}), .tokens_per_key = 2}, keys,
      PreparedQueries{a.output({8, 4, 64}, kUInt8), a.output({8, 4}), a.output({8, 4}, kFloat32), a.output({8})});
}

inline Call prepare_pools(Arena& a) {
  const KeyInputs keys{.cache = a.output({2, 64, 128}, kBFloat16),
                       .keys = a.floats({8, 256}),
                       .block_table = a.ints({1, 1}, 1),
                       .q_indptr = a.ints({2}, 0, 8),
                       .norm = {a.floats({128}), a.floats({128})},
                       .compressor = Compressor{a.floats({4, 128}), a.floats({1, 6, 256})},
                       .pooling = KeyPooling::kGated};
  return call(prepare_step, a.ints({8}, 0, 1), Rotation{a.floats({8, 32, 2})},
              QueryInputs{.q = a.floats({8, 4, 128}), .norm = {a.floats({128})}}, keys,
              PreparedQueries{a.output({8, 4, 128}, kBFloat16), {}, a.output({8, 4}, kFloat32), a.output({8})});
}

inline Call compress(Arena& a, int ratio) {
  const int rows = 2 * ratio + 3;
  const int width = ratio == 1 ? 512 : ratio == 4 ? 2048 : 1024;
  LatentInputs inputs{.cache = a.output({2, 8, 288}, kUInt8),
                      .tokens = a.floats({rows, width}),
                      .block_table = a.ints({1, 1}, 1),
                      .q_indptr = a.ints({2}, 0, rows),
                      .norm_weight = a.floats({512}),
                      .table = a.floats({rows, 32, 2}),
                      .tokens_per_key = ratio,
                      .format = MlaCacheFormat::kV41Fp4New};
  if (ratio > 1)
    inputs.compressor = Compressor{a.floats({ratio, width / 2}), a.floats({1, 2 * std::int64_t{ratio}, width})};
  return call(prepare_latents, a.ints({rows}, 0, 1), inputs, a.output({rows, 512}, kBFloat16));
}

inline Call turn_heads(Arena& a, bool in_place) {
  const HeadInputs inputs{.heads = a.halves({4, 3, 512}), .table = a.floats({8, 32, 2}), .inverse = true};
  return call(rotate_heads, a.ints({4}, 1, 1), inputs, in_place ? inputs.heads : a.output({4, 3, 512}, kBFloat16));
}

inline Call list_windows(Arena& a) {
  return call(window_slots, a.ints({4}, 100, 20), WindowInputs{a.ints({4, 3}, 1, 1)},
              WindowOutputs{a.output({4, 128}), a.output({4})});
}

inline Call scale(Arena& a) {
  return call(scale_weights, a.floats({2, 4}), 0.5, a.floats({2, 4}), a.output({2, 4}, kFloat32));
}

inline Call prepare_tokens(Arena& a) {
  const MlaInputs inputs{.q_pe = a.floats({4, 2, 64}),
                         .ckv = a.floats({4, 512}),
                         .kpe = a.floats({4, 64}),
                         .cache = a.output({2, 8, 656}, kUInt8),
                         .block_table = a.ints({1, 1}, 1),
                         .q_indptr = a.ints({2}, 0, 4),
                         .norm_weight = a.floats({512}),
                         .table = a.floats({8, 32, 2})};
  return call(prepare_mla, a.ints({4}, 1, 1), inputs, a.output({4, 2, 64}, kFloat32));
}

inline Call swap_tokens(Arena& a) {
  return call(swap_in, a.output({2, 64, 656}, kUInt8),
              SwapInputs{a.bytes(kUInt8, {5, 64, 656}), a.ints({1, 32}, 1, 5), a.ints({1}, 200), a.ints({1, 4}, 1, 1),
                         a.ints({1, 65}, 1, 1)},
              SwapState{a.ints({1, 64}, -1), a.entries({1, 64}, 64)},
              SwapOutputs{a.output({1, 32}), a.output({1, 32})});
}

inline Call reset_state(Arena& a) {
  return call(reset_swap_state, SwapState{a.output({2, 8}), a.entries({2, 8}, 3)}, a.ints({1}, 1), 4);
}

inline Call copy_tokens(Arena& a) {
  return [cache = a.output({1, 8, 656}, kUInt8), source = a.bytes(kUInt8, {1, 8, 656}), slots = a.ints({4}, 1, 1),
          source_slots = a.ints({4}, 7, -1)](const Context& context) {
    copy_mla_tokens(cache, source, slots, source_slots, context);
  };
}

inline Call remap(Arena& a) { return call(remap_slots, a.ints({4}, 1, 1), a.ints({8}, 50, 1), a.output({4})); }

inline Call read(Arena& a) { return call(read_pages, a.bytes(kUInt8, {4, 64, 132}), a.ints({3}, 1, 1)); }

struct Case {
  const char* name;  // starts with that of the kernel which it is there for
  Call (*make)(Arena&);
  bool writes = true;

  friend std::ostream& operator<<(std::ostream& stream, const Case& shown) { return stream << shown.name; }
};

inline std::vector<Case> every_case() {
  return {
      {"clear", [](Arena& a) { return pick(a, 1, 65536); }},
      {"decode", [](Arena& a) { return pick(a, 1, 16384); }},
      {"decode_posted", [](Arena& a) { return pick(a, 1, 8192); }},
      {"decode_fp4", [](Arena& a) { return pick(a, 1, 8192, true); }},
      {"decode_scores", [](Arena& a) { return score(a, 1); }},
      {"grouped", [](Arena& a) { return pick(a, 40, 2048); }},
      {"grouped_fp4", [](Arena& a) { return pick(a, 40, 2048, true); }},
      {"block_maxima_and_select_blocks", [](Arena& a) { return pick_head_blocks(a, 128); }},
      {"block_maxima_portable", [](Arena& a) { return pick_head_blocks(a, 64); }},
      {"few_heads_and_select_pools", pick_pools_for_few_heads},
      {"decode_unscaled", [](Arena& a) { return pick_unscaled(a, 1); }},
      {"grouped_unscaled", [](Arena& a) { return pick_unscaled(a, 40); }},
      {"grouped_scores", [](Arena& a) { return score(a, 20); }},
      {"grouped_flat", pick_flat},
      {"grouped_and_select_candidates", [](Arena& a) { return choose_blocks(a, false); }},
      {"grouped_and_select_candidates_fp4", [](Arena& a) { return choose_blocks(a, true); }},
      {"tables_and_positions", pick_among_blocks},
      {"grouped_and_last_keys", pick_keeping},
      {"count_and_expand_pools", pick_pools},
      {"order_and_shared_keys", prefix_order},
      {"tournament", [](Arena& a) { return select(a, 1000, 16); }},
      {"one_pass", [](Arena& a) { return select(a, 4000, 512); }},
      {"one_pass_with_starts", [](Arena& a) { return select(a, 4000, 512, true); }},
      {"one_pass_pieces", [](Arena& a) { return select(a, 50'000, 512); }},
      {"select", [](Arena& a) { return select(a, 8501, 4100); }},
      {"select_split_rows", [](Arena& a) { return select(a, 300'000, 4100); }},
      {"clustered", [](Arena& a) { return attend_sparsely(a, 2, 16, 900, true); }},
      {"clustered_with_counts", [](Arena& a) { return attend_sparsely(a, 2, 16, 900, false, true); }},
      {"narrow_sparse", [](Arena& a) { return attend_sparsely(a, 140, 4, 40, true); }},
      {"narrow_sparse_with_counts", [](Arena& a) { return attend_sparsely(a, 140, 4, 90, false, true); }},
      {"narrow_sparse_many_heads", [](Arena& a) { return attend_sparsely(a, 17, 128, 100, true); }},
      {"sample_and_union", [](Arena& a) { return attend_sparsely(a, 1024, 1, 400, false); }},
      {"mark_runs_and_unpack", [](Arena& a) { return attend_sparsely(a, 512, 33, 200, true); }},
      {"narrow_dense", [](Arena& a) { return attend_densely(a, 1, 2000); }},
      {"wide_sparse", [](Arena& a) { return attend_sparsely(a, 9, 128, 100, false); }},
      {"wide_dense", [](Arena& a) { return attend_densely(a, 24, 300); }},
      {"attention", [](Arena& a) { return attend_sparsely(a, 2, 16, 40, false); }},
      {"merge_partials", [](Arena& a) { return attend_sparsely(a, 1, 16, 9000, true); }},
      {"sliced", [](Arena& a) { return attend_to_v41(a, 140); }},
      {"sliced_split_rows", [](Arena& a) { return attend_to_v41(a, 2); }},
      {"gqa", attend_to_heads},
      {"list_readers_by_block_and_merge_picks", attend_to_blocks},
      {"merge_states", merge},
      {"merge_candidates", merge_ranks},
      {"store_keys", store_indexer_keys},
      {"gather_keys", gather_indexer_keys},
      {"store_tokens", store_tokens},
      {"gather_tokens", gather_tokens},
      {"prepare", [](Arena& a) { return prepare(a, false); }},
      {"prepare_compressed", [](Arena& a) { return prepare(a, true); }},
      {"prepare_v41", prepare_v41},
      {"prepare_pools", prepare_pools},
      {"prepare_latents_1", [](Arena& a) { return compress(a, 1); }},
      {"prepare_latents_2", [](Arena& a) { return compress(a, 2); }},
      {"prepare_latents_4", [](Arena& a) { return compress(a, 4); }},
      {"prepare_latents_128", [](Arena& a) { return compress(a, 128); }},
      {"rotate_heads", [](Arena& a) { return turn_heads(a, false); }},
      {"rotate_heads_in_place", [](Arena& a) { return turn_heads(a, true); }},
      {"window_slots", list_windows},
      {"scale_weights", scale},
      {"prepare_mla", prepare_tokens},
      {"plan_swap", swap_tokens},
      {"reset_swap_state", reset_state},
      {"copy_tokens", copy_tokens},
      {"remap_slots", remap},
      {"read_pages", read, false},
  };
}

}  // namespace kvsieve::cases

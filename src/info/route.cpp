// Asks the operations' routes, and names what they answer.
#include "kvsieve/route.h"

#include <optional>
#include <utility>

#include "attention/gqa/route.h"
#include "attention/route.h"
#include "base/checks.h"
#include "cuda/context.h"
#include "cuda/device.h"
#include "formats/cache_checks.h"
#include "indexer/arguments.h"
#include "indexer/candidates/tables.h"
#include "indexer/route.h"
#include "indexer/scorer_route.h"
#include "kvsieve/limits.h"
#include "prepare/route.h"
#include "topk/backends.h"
#include "topk/route.h"

namespace kvsieve {
namespace {

using Launches = std::vector<KernelLaunch>;
using gpu::Card;

constexpr const char* kCall = "route";

// Hands out each size once, so that a misspelt one is left over.
class Sizes {
 public:
  Sizes(const std::string& call, NamedNumbers sizes) : call_(call), left_(std::move(sizes)) {}

  std::optional<int> optional(const char* name, int least, int most) {
    const auto entry = left_.extract(name);
    return entry ? std::optional(check_range(kCall, name, entry.mapped(), least, most)) : std::nullopt;
  }

  int required(const char* name, int least, int most) {
    const std::optional<int> value = optional(name, least, most);
    if (!value) fail<TypeError>(kCall, name, " is missing, expected it for ", call_);
    return *value;
  }

  bool flag(const char* name, bool otherwise = false) { return optional(name, 0, 1).value_or(otherwise ? 1 : 0) != 0; }

  void check_all_used() const {
    if (!left_.empty()) fail<TypeError>(kCall, "got ", left_.begin()->first, ", which ", call_, " does not have");
  }

 private:
  const std::string& call_;
  NamedNumbers left_;
};

KernelLaunch clearing() { return {"clear_kernel", {{"blocks", 1}}}; }

// What the kernels that score add to their choices.
NamedNumbers scorer(Sizes& sizes, Backend backend) {
  const bool is_fp4 = sizes.flag("fp4");
  const bool is_fnuz = sizes.flag("fnuz");
  if (is_fp4 && is_fnuz) fail(kCall, "got fp4 and fnuz, expected at most one of them");
  const std::optional<int> unscaled_bits = sizes.optional("unscaled_bits", 8, 16);
  const KeyFormat fp8 = is_fnuz ? KeyFormats::kId<Fp8FnuzKey> : KeyFormats::kId<Fp8Key>;
  const KeyFormat format = is_fp4 ? KeyFormats::kId<Fp4Key> : fp8;
  const gpu::ScorerRoute route =
      gpu::route_scorer(backend, format, sizes.optional("heads", 1, kMaxHeads).value_or(64), unscaled_bits.has_value());
  return {{"hopper", route.backend == Backend::kHopper ? 1 : 0},
          {"code_bits", unscaled_bits.value_or(code_bits(format))},
          {"padded_heads", route.padded_heads}};
}

KernelLaunch describe(const gpu::IndexerStep& step, NamedNumbers scorer) {
  using enum gpu::IndexerStep::Kernel;
  if (step.kernel == kClear) return clearing();
  KernelLaunch launch{"select_kernel", {{"blocks", step.blocks}, {"rows", step.rows.end - step.rows.begin}}};
  if (step.kernel == kSelect || step.kernel == kSelectBlocks) {
    launch.choices["splits"] = step.splits ? 1 : 0;
    if (step.kernel == kSelectBlocks) launch.choices["candidates"] = 1;
    return launch;
  }
  launch.kernel = step.kernel == kDecode ? "decode_kernel" : "grouped_kernel";
  launch.choices.merge(scorer);
  launch.choices["both_ways"] = step.rival != gpu::IndexerStep::Rival::kNone ? 1 : 0;
  if (step.kernel != kDecode) launch.choices["prefixes"] = step.kernel == kPrefixes ? 1 : 0;
  return launch;
}

// Notes out_candidates in the shape, and returns the candidates that are given.
CandidateBlocks candidates(Sizes& sizes, gpu::IndexerShape& shape) {
  const int shift = check_candidate_shift(kCall, sizes.optional("candidate_size", 1, kMaxCandidateSize).value_or(8));
  const CandidateBlocks given{sizes.optional("candidates", 1, kMaxCandidates).value_or(0), shift};
  const CandidateBlocks wanted{sizes.optional("out_candidates", 1, kMaxCandidates).value_or(0), shift};
  check_one_use(kCall, given, wanted);
  if (wanted.given()) shape.want_candidates(wanted);
  return given;
}

Launches indexer(Sizes& sizes, bool selects, bool is_flat, Backend backend, const Card& card) {
  gpu::IndexerShape shape;
  shape.num_rows = sizes.required("rows", 1, kMaxQueries);
  shape.is_flat = is_flat;
  if (!is_flat) shape.num_requests = sizes.optional("requests", 0, kMaxRows);
  shape.max_length = sizes.required("keys", 0, kMaxRowLength);
  const auto hint = sizes.optional("max_seq_len", 0, kMaxRows);
  shape.expected_length = lesser(hint.value_or(kMaxRows), shape.max_length);
  shape.has_hint = hint.has_value();
  if (selects) {
    shape.unscored_width = shape.k = sizes.required("k", 1, kMaxK);
    shape.max_unscored_length = sizes.flag("out_scores") ? 0 : shape.k;
    shape.has_prefix_order = !is_flat && !shape.num_requests && sizes.flag("prefix_groups");
    shape.workspace_is_clean = sizes.flag("workspace_is_clean", true);
  } else {
    shape.max_length = shape.expected_length;
    if (sizes.flag("clean", true)) shape.unscored_width = shape.max_length;
  }
  const NamedNumbers choices = scorer(sizes, backend);
  shape.backend = choices.at("hopper") != 0 ? Backend::kHopper : Backend::kPortable;
  Launches launches;
  const auto add = [&](const gpu::IndexerStep& step) { launches.push_back(describe(step, choices)); };
  const auto follow = [&] { gpu::IndexerRoute(shape, card, add).follow(); };

  const CandidateBlocks given = selects && !is_flat ? candidates(sizes, shape) : CandidateBlocks{};
  if (selects && !is_flat && !given.given() && !shape.wanted.given() && sizes.flag("keep")) {
    const bool has_scores = std::exchange(shape.max_unscored_length, shape.k) == 0;
    shape.keeps_ends = true;
    follow();
    launches.push_back({"last_keys_kernel", {{"blocks", shape.num_rows}}});
    if (!has_scores) return launches;
    shape.keeps_ends = shape.has_prefix_order = false;
    shape.num_requests.reset();
    shape.expected_length = shape.max_length = lesser(shape.max_length, shape.k);
    shape.k = shape.max_unscored_length = 0;
  }
  if (!given.given()) {
    follow();
    return launches;
  }
  const TableShape tables(given, check_page_shift(kCall, sizes.optional("page_size", 1, kMaxPageSize).value_or(64)),
                          shape.max_length);
  const bool has_positions = sizes.flag("out_positions");
  shape.num_requests.reset();
  shape.has_prefix_order = false;
  shape.max_length = tables.max_length;
  shape.expected_length = lesser(shape.expected_length, shape.max_length);
  tables.for_slabs(shape.num_rows, gpu::table_room_bytes(card.facts.num_sms), [&](RowRange rows) {
    shape.num_rows = rows.end - rows.begin;
    launches.push_back({"tables_kernel", {{"blocks", shape.num_rows}}});
    follow();
    if (has_positions) launches.push_back({"positions_kernel", {{"blocks", shape.num_rows}}});
  });
  return launches;
}

Launches topk(Sizes& sizes, const Card& card) {
  using enum gpu::TopkRoute::Kernel;
  const gpu::TopkRoute route = route_topk({.num_rows = sizes.required("rows", 1, kMaxRows),
                                           .width = sizes.required("width", 0, kMaxSlots),
                                           .k = sizes.required("k", 1, kMaxK),
                                           .fills = sizes.flag("fill"),
                                           .workspace_is_clean = sizes.flag("workspace_is_clean", true)},
                                          card);
  KernelLaunch launch{"select_kernel", {{"splits", route.grid.min_split_size > 0 ? 1 : 0}}};
  if (route.kernel == kTournament)
    launch = {"tournament_kernel", {{"threads", route.threads}, {"heat_lanes", route.heat_lanes}}};
  if (route.kernel == kOnePass) launch = {"one_pass_kernel", {}};
  if (route.kernel == kOnePassPieces) launch = {"one_pass_pieces_kernel", {}};
  launch.choices["blocks"] = route.blocks;
  return route.clears ? Launches{clearing(), launch} : Launches{launch};
}

KernelLaunch attention_launch(const gpu::AttentionStep& step, const char* choice, int value) {
  using enum gpu::AttentionKernel;
  KernelLaunch launch{"narrow_kernel",
                      {{"blocks", step.blocks}, {"tile_queries", tile_of(step.kernel).queries}, {choice, value}}};
  if (step.kernel == kWide) launch.kernel = "wide_kernel";
  if (step.kernel == kPortable) launch.kernel = "attention_kernel";
  if (is_clustered(step.kernel)) launch.kernel = "clustered_kernel";
  return launch;
}

void add_merge(Launches& launches, const gpu::AttentionStep& step) {
  if (step.merge_blocks > 0)
    launches.push_back({"merge_partials_kernel", {{"blocks", step.merge_blocks}, {"partials", step.partials}}});
}

gpu::AttentionShape attention_shape(Sizes& sizes, const char* length) {
  gpu::AttentionShape shape;
  shape.num_heads = sizes.required("heads", 1, kMaxHeads);
  shape.num_rows = sizes.required("rows", 1, lesser(kMaxQueries / shape.num_heads, kMaxRequests));
  shape.max_length = sizes.required(length, 0, kMaxRowLength);
  shape.is_packed = sizes.flag("packed");
  shape.batch_invariant = sizes.flag("batch_invariant");
  shape.workspace_is_clean = sizes.flag("workspace_is_clean", true);
  return shape;
}

Launches dense_attention(Sizes& sizes, Backend backend, const Card& card) {
  gpu::AttentionShape shape = attention_shape(sizes, "keys");
  shape.num_requests = sizes.optional("requests", 0, kMaxRequests);
  Launches launches;
  const auto add = [&](const gpu::AttentionStep& step) {
    if (step.clears) launches.push_back(clearing());
    launches.push_back(attention_launch(step, "both_ways", step.takes.most != 0 ? 1 : 0));
    add_merge(launches, step);
  };
  const gpu::DenseRoute route = route_dense(shape, backend, card);
  add(route.first);
  if (route.second) add(*route.second);
  return launches;
}

Launches sparse_attention(Sizes& sizes, Backend backend, const Card& card, const gpu::CountClusters& count_clusters) {
  gpu::AttentionShape whole = attention_shape(sizes, "k");
  whole.extra_length = sizes.optional("extra_k", 0, kMaxRowLength).value_or(0);
  whole.max_length += whole.extra_length;
  whole.num_slots = sizes.optional("slots", 0, INT32_MAX).value_or(0);
  Launches launches;
  gpu::for_sparse_slabs(whole, backend, card, count_clusters, [&](int, const gpu::SparseRoute& route) {
    const auto add = [&](const gpu::AttentionStep& step) {
      launches.push_back(attention_launch(step, "pieces", step.pieces));
    };
    if (route.by_union) launches.push_back({"sample_kernel", {{"blocks", route.by_union->sampled_groups}}});
    if (route.by_unpacking) {
      launches.push_back({"mark_runs_kernel", {{"blocks", route.by_unpacking->blocks}}});
      launches.push_back(
          {"unpack_kernel", {{"blocks", route.by_unpacking->blocks}, {"most_runs", route.by_unpacking->most_runs}}});
    }
    add(route.by_row);
    launches.back().choices["slab_rows"] = route.rows;
    if (route.by_union) {
      launches.push_back(
          {"union_kernel", {{"blocks", route.by_union->blocks}, {"group_rows", route.by_union->group_rows}}});
      add(route.by_union->attention);
    }
    if (route.by_unpacking) add(route.by_unpacking->attention);
    add_merge(launches, route.by_row);
  });
  return launches;
}

Launches gqa(Sizes& sizes, const Card& card) {
  const gpu::AttentionShape shape = attention_shape(sizes, "k");
  const int key_heads = sizes.optional("key_heads", 1, shape.num_heads).value_or(1);
  const gpu::AttentionStep step = route_gqa(shape, key_heads, sizes.optional("dim", 128, 256).value_or(128), card);
  Launches launches{{"gqa_kernel", {{"blocks", step.blocks}, {"pieces", step.pieces}}}};
  add_merge(launches, step);
  return launches;
}

Launches prepare(Sizes& sizes, const Card& card) {
  const int heads = sizes.required("heads", 1, kMaxHeads);
  return {
      {"prepare_kernel", {{"query_lanes", query_lanes(heads * sizes.required("rows", 1, kMaxQueries / heads), card)}}}};
}

Launches route(const std::string& call, const NamedNumbers& numbers, Backend backend, const CardFacts& facts,
               int max_sms, const gpu::CountClusters& count_clusters) {
  const Card card(facts, check_range(kCall, "max_sms", max_sms, 0, INT32_MAX));
  Sizes sizes(call, numbers);
  Launches launches;
  if (call == "index_topk" || call == "index_topk_flat" || call == "index_scores" || call == "index_scores_flat") {
    launches = indexer(sizes, call.starts_with("index_topk"), call.ends_with("_flat"), backend, card);
  } else if (call == "topk") {
    launches = topk(sizes, card);
  } else if (call == "mla_attention") {
    launches = dense_attention(sizes, backend, card);
  } else if (call == "sparse_mla_attention") {
    launches = sparse_attention(sizes, backend, card, count_clusters);
  } else if (call == "sparse_attention" || call == "block_sparse_attention") {
    launches = gqa(sizes, card);
  } else if (call == "prepare_queries" || call == "prepare_step") {
    launches = prepare(sizes, card);
  } else {
    fail(kCall, "call is '", call, "', expected index_topk, index_topk_flat, index_scores, index_scores_flat, topk, ",
         "mla_attention, sparse_mla_attention, sparse_attention, block_sparse_attention, prepare_queries or "
         "prepare_step");
  }
  sizes.check_all_used();
  return launches;
}

}  // namespace

Launches route(const std::string& call, const NamedNumbers& sizes, Device device, int max_sms) {
  const Backend backend = choose_backend(kCall, device);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) {
      return route(call, sizes, backend, gpu::card_facts(device.index), max_sms, [&](int blocks) {
        const CallScope scope(kCall, device, {});
        return gpu::resident_attention_clusters(blocks);
      });
    }
  }
  fail(kCall, "got device ", to_string(device), ", expected a GPU or a made-up card");
}

// A made-up card's SMs can all form clusters.
Launches route(const std::string& call, const NamedNumbers& sizes, const CardFacts& card, int max_sms) {
  constexpr int kMostSms = 1 << 12;
  check_range(kCall, "num_sms", card.num_sms, 1, kMostSms);
  const bool has_clusters = card.compute_capability == 90;
  return route(call, sizes, choose_gpu_backend(kCall, card.compute_capability, nullptr), card, max_sms,
               [&](int blocks) { return has_clusters ? card.num_sms / blocks : 0; });
}

}  // namespace kvsieve

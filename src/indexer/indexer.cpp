// The indexer's calls: check the arguments, then hand them to a back end.
#include "kvsieve/indexer.h"

#include <algorithm>
#include <cstddef>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

#include "base/call_checks.h"
#include "base/checks.h"
#include "cuda/context.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "indexer/arguments.h"
#include "indexer/backends.h"
#include "indexer/candidates/tables.h"
#include "indexer/few_heads/pick.h"
#include "indexer/keep/last_keys.h"
#include "indexer/pools/arguments.h"
#include "indexer/scorer_route.h"

namespace kvsieve {
namespace {

int check_k(const char* call, std::int64_t k) { return check_range(call, "k", k, 1, kMaxK); }

Backend scorer_of(const char* call, Device device, const IndexerParams& params) {
  const Backend backend = choose_backend(call, device);
  if (backend == Backend::kCpu) return backend;
  return gpu::route_scorer(backend, params.cache.format, params.num_heads, params.unscaled.given()).backend;
}

std::size_t workspace_bytes(Backend backend, Device device, int k, bool shares_keys) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu)
      return gpu::index_topk_workspace_bytes(k, gpu::card_facts(device.index).num_sms, shares_keys);
  }
  return 0;
}

void pick(Backend backend, const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
          const Context& context) {
  if constexpr (kWithCuda) {
    if (backend == Backend::kHopper) return hopper::index_topk(params, topk, options, context);
    if (backend == Backend::kPortable) return portable::index_topk(params, topk, options, context);
  }
  cpu::index_topk(params, topk, options, context);  // arithmetic binds there, so shared reads would save nothing
}

void score(Backend backend, const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  if constexpr (kWithCuda) {
    if (backend == Backend::kHopper) return hopper::index_scores(params, scores, context);
    if (backend == Backend::kPortable) return portable::index_scores(params, scores, context);
  }
  cpu::index_scores(params, scores, context);
}

void write_last_keys(Backend backend, const LastKeys& keys, const Context& context) {
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::write_last_keys(keys, context);
  }
  cpu::write_last_keys(keys, context);
}

// Selection sees no true score of a kept key. So the picks are scored again, with their slots as a table of single
// keys.
void pick_keeping(Backend backend, IndexerParams params, TopkParams topk, const TopkOptions& options,
                  const Context& context) {
  const OutputRows<float> scores = std::exchange(topk.scores, {});
  pick(backend, params, topk, options, context);
  write_last_keys(backend, {static_cast<const PagedParams&>(params), topk, options.keep.last}, context);
  if (scores.data == nullptr) return;
  use_own_tables(params, topk.slots, topk.k, 0);
  params.expected_length = params.max_length = std::min(params.max_length, topk.k);
  score(backend, params, {.scores = scores, .width = topk.k}, context);
}

// Each slab of rows is an ordinary call on tables of its own. On a GPU they take the end of the workspace.
void pick_among(Backend backend, Device device, const IndexerParams& params, const TopkParams& topk,
                const GivenCandidates& given, Context context) {
  const TableShape shape(given, params.cache.page_shift, params.max_length);
  const auto run = [&](int room_bytes, void* memory, auto write_tables, auto restore_positions) {
    shape.for_slabs(params.num_rows, room_bytes, [&](RowRange rows) {
      const CandidateTables tables(params, given, shape, rows, memory);
      const TopkParams slab = topk.from_row(rows.begin);
      write_tables(tables, context);
      pick(backend, tables.as_call(params.unscaled), slab, {}, context);
      if (topk.positions.data != nullptr) restore_positions(tables, slab, context);
    });
  };
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) {
      const int room_bytes = gpu::table_room_bytes(gpu::card_facts(device.index).num_sms);
      context.workspace_bytes = workspace_bytes(backend, device, topk.k, true) - room_bytes;
      return run(room_bytes, static_cast<std::byte*>(context.workspace) + context.workspace_bytes, gpu::write_tables,
                 gpu::restore_positions);
    }
  }
  const int room_bytes = shape.slab_rows(params.num_rows, cpu::kTableRoomBytes) * shape.row_bytes();
  std::vector<std::byte> memory(room_bytes);
  run(room_bytes, memory.data(), cpu::write_tables, cpu::restore_positions);
}

void pick_pools(Backend backend, IndexerParams params, const PooledRows& rows, const TopkOptions& options,
                const Context& context) {
  params.seq_lens = rows.pool_lens();
  const auto run = [&](auto count_pools, auto expand_pools) {
    count_pools(rows, context);
    pick(backend, params, rows.picks(), options, context);
    expand_pools(rows, context);
  };
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return run(gpu::count_pools, gpu::expand_pools);
  }
  run(cpu::count_pools, cpu::expand_pools);
}

template <class Inputs, class Outputs>
void run_topk(const char* call, const Inputs& inputs, std::int64_t k, const Outputs& outputs, const Context& context) {
  const IndexerParams params = check_inputs(call, inputs);
  const TopkParams topk = check_topk_outputs(call, inputs, check_k(call, k), outputs);
  constexpr bool kIsPaged = std::is_same_v<Inputs, IndexerInputs>;
  TopkOptions options;
  if constexpr (kIsPaged) options = check_options(call, inputs, topk.k, outputs, params.num_requests);
  const Device device = inputs.q.device;
  const Backend backend = scorer_of(call, device, params);
  const bool shares_keys = params.shares_keys() || options.any();
  const Tensor workspace =
      check_workspace(call, context, workspace_bytes(backend, device, topk.k, shares_keys), topk.k);
  Tensor out_positions;
  Tensor out_candidates;
  if constexpr (kIsPaged) {
    out_positions = outputs.out_positions;
    out_candidates = outputs.out_candidates;
  }
  check_apart_from_inputs(call, inputs,
                          {{"out", outputs.out},
                           {"out_positions", out_positions},
                           {"out_scores", outputs.out_scores},
                           {"out_candidates", out_candidates},
                           {"workspace", workspace}});

  const CallScope scope(call, device, context);
  const bool checks_values = should_check_values(call, device, context);
  if (checks_values) check_values(call, inputs, params, context);
  if (params.num_rows == 0) return;
  const auto few_heads = kIsPaged || topk.scores.data != nullptr
                             ? std::nullopt
                             : gpu::find_few_heads_route(params, topk.k, device, context);
  if (few_heads) {
    gpu::pick_flat_keys(*few_heads, params, topk, device, context);
  } else if (options.given.given()) {
    pick_among(backend, device, params, topk, options.given, context);
  } else if (options.keep.given()) {
    pick_keeping(backend, params, topk, options, context);
  } else {
    pick(backend, params, topk, options, context);
  }
  if (checks_values) check_rows_picked(call, inputs, outputs.out, params, context);
}

template <class Inputs>
void run_scores(const char* call, const Inputs& inputs, const Tensor& out, bool clean, const Context& context) {
  IndexerParams params = check_inputs(call, inputs);
  const ScoresParams scores = check_scores_output(call, inputs, out, clean, params);
  check_apart_from_inputs(call, inputs, {{"out", out}});
  const Device device = inputs.q.device;
  const Backend backend = scorer_of(call, device, params);

  const CallScope scope(call, device, context);
  if (should_check_values(call, device, context)) check_values(call, inputs, params, context);
  if (params.num_rows == 0 || scores.width == 0) return;
  score(backend, params, scores, context);
}

}  // namespace

std::size_t index_topk_workspace_bytes(Device device, std::int64_t k) {
  return workspace_bytes(choose_backend("index_topk", device), device, check_k("index_topk", k), true);
}

std::size_t decode_workspace_bytes(Device device, std::int64_t k) {
  return workspace_bytes(choose_backend("index_topk", device), device, check_k("index_topk", k), false);
}

void index_topk(const IndexerInputs& inputs, std::int64_t k, const TopkOutputs& outputs, const Context& context) {
  run_topk("index_topk", inputs, k, outputs, context);
}

void index_topk_pooled(const IndexerInputs& inputs, std::int64_t k, const Pooling& pooling, const Tensor& out,
                       const Context& context) {
  constexpr const char* kCall = "index_topk_pooled";
  IndexerParams params = check_inputs(kCall, inputs, "token_lens");
  const PooledRows rows = check_pooling(kCall, inputs, params, check_k(kCall, k), pooling, out);
  if (inputs.max_seq_len) {
    params.expected_length =
        static_cast<int>(std::min<std::int64_t>(*inputs.max_seq_len / rows.pool_size, params.max_length));
  }
  TopkOptions options;
  options.order = check_prefix_order(kCall, inputs, params.num_requests);
  const Device device = inputs.q.device;
  const Backend backend = scorer_of(kCall, device, params);
  const auto few_heads = options.any() ? std::nullopt : gpu::find_few_heads_route(params, rows.k, device, context);
  const std::size_t bytes =
      workspace_bytes(backend, device, rows.k, params.shares_keys() || options.any() || few_heads.has_value());
  const Tensor workspace = check_workspace(kCall, context, bytes, rows.k);
  check_apart_from_inputs(kCall, inputs, {{"out", out}, {"workspace", workspace}}, "token_lens");
  check_apart(kCall, {{"out", out}, {"workspace", workspace}}, {{"token_table", pooling.token_table}});

  const CallScope scope(kCall, device, context);
  if (should_check_values(kCall, device, context)) check_pooled_values(kCall, inputs, params, pooling, rows, context);
  if (params.num_rows == 0) return;
  if (few_heads) return gpu::pick_pools(*few_heads, params, rows, device, context);
  pick_pools(backend, params, rows, options, context);
}

void index_topk_flat(const FlatIndexerInputs& inputs, std::int64_t k, const FlatTopkOutputs& outputs,
                     const Context& context) {
  run_topk("index_topk_flat", inputs, k, outputs, context);
}

void index_scores(const IndexerInputs& inputs, const Tensor& out, bool clean, const Context& context) {
  run_scores("index_scores", inputs, out, clean, context);
}

void index_scores_flat(const FlatIndexerInputs& inputs, const Tensor& out, bool clean, const Context& context) {
  run_scores("index_scores_flat", inputs, out, clean, context);
}

}  // namespace kvsieve

// The declarations of the indexer's calls.
#include <cstddef>
#include <cstdint>

#include "base/call_checks.h"
#include "base/checks.h"
#include "binding/call.h"
#include "binding/ffi.h"
#include "indexer/arguments.h"
#include "kvsieve/indexer.h"
#include "kvsieve/limits.h"
#include "kvsieve/prefix.h"

namespace kvsieve::ffi {
namespace {

IndexerInputs paged_inputs(Call& call, const char* lengths_name = "seq_lens") {
  return {.q = call.input("q"),
          .cache = call.input("cache"),
          .weights = call.optional_input("weights"),
          .seq_lens = call.indices(lengths_name),
          .block_table = call.indices("block_table"),
          .q_indptr = call.optional_indices("q_indptr"),
          .table_rows = call.optional_indices("table_rows"),
          .max_seq_len = call.optional_integer("max_seq_len")};
}

void add_format(Call& call, IndexerInputs& inputs) {
  inputs.q_scales = call.optional_input("q_scales");
  inputs.layout = call.layout();
}

Keep keep(Call& call) {
  return {call.optional_integer("keep_first").value_or(0), call.optional_integer("keep_last").value_or(0)};
}

FlatIndexerInputs flat_inputs(Call& call) {
  return {.q = call.input("q"),
          .keys = call.input("keys"),
          .scales = call.optional_input("scales"),
          .weights = call.optional_input("weights"),
          .starts = call.indices("starts"),
          .ends = call.indices("ends"),
          .max_seq_len = call.optional_integer("max_seq_len"),
          .q_scales = call.optional_input("q_scales")};
}

void index_topk(Call& call) {
  IndexerInputs inputs = paged_inputs(call);
  const std::int64_t k = call.integer("k");
  TopkOutputs outputs{.out = call.integer_output("out"),
                      .out_positions = call.optional_integer_output("out_positions"),
                      .out_scores = call.optional_output("out_scores")};
  call.workspace();
  add_format(call, inputs);
  inputs.prefix_groups = call.optional_indices("prefix_groups");
  outputs.out_candidates = call.optional_integer_output("out_candidates");
  inputs.candidates = call.optional_indices("candidates");
  inputs.candidate_size = call.optional_integer("candidate_size").value_or(inputs.candidate_size);
  inputs.keep = keep(call);
  call.run(kvsieve::index_topk, inputs, k, outputs);
}

void index_topk_pooled(Call& call) {
  IndexerInputs inputs = paged_inputs(call, "token_lens");
  const std::int64_t k = call.integer("k");
  const Pooling pooling{.pool_size = call.integer("pool_size"),
                        .token_table = call.optional_indices("token_table"),
                        .token_page_size = call.integer("token_page_size")};
  const Tensor out = call.integer_output("out");
  call.workspace();
  add_format(call, inputs);
  inputs.prefix_groups = call.optional_indices("prefix_groups");
  call.run(kvsieve::index_topk_pooled, inputs, k, pooling, out);
}

void index_topk_blocks(Call& call) {
  IndexerInputs inputs{.q = call.input("q"),
                       .cache = call.input("cache"),
                       .seq_lens = call.indices("seq_lens"),
                       .block_table = call.indices("block_table"),
                       .q_indptr = call.optional_indices("q_indptr"),
                       .table_rows = call.optional_indices("table_rows")};
  const std::int64_t k = call.integer("k");
  const std::int64_t block_size = call.integer("block_size");
  const Tensor out = call.integer_output("out");
  call.workspace();
  inputs.keep = keep(call);
  call.run(kvsieve::index_topk_blocks, inputs, k, block_size, out);
}

void index_scores(Call& call) {
  IndexerInputs inputs = paged_inputs(call);
  const bool clean = call.flag("clean");
  const Tensor out = call.output("out");
  call.unwritten_workspace();
  add_format(call, inputs);
  call.run(kvsieve::index_scores, inputs, out, clean);
}

void index_topk_flat(Call& call) {
  FlatIndexerInputs inputs = flat_inputs(call);
  inputs.offsets = call.optional_indices("offsets");
  const std::int64_t k = call.integer("k");
  const FlatTopkOutputs outputs{.out = call.integer_output("out"), .out_scores = call.optional_output("out_scores")};
  call.workspace();
  call.run(kvsieve::index_topk_flat, inputs, k, outputs);
}

void index_scores_flat(Call& call) {
  const FlatIndexerInputs inputs = flat_inputs(call);
  const bool clean = call.flag("clean");
  const Tensor out = call.output("out");
  call.unwritten_workspace();
  call.run(kvsieve::index_scores_flat, inputs, out, clean);
}

void find_prefix_groups(Call& call) {
  const PrefixInputs inputs{.seq_lens = call.indices("seq_lens"),
                            .block_table = call.indices("block_table"),
                            .page_size = call.integer("page_size"),
                            .table_rows = call.optional_indices("table_rows")};
  call.run(kvsieve::find_prefix_groups, inputs, call.integer_output("out"));
}

// index_topk's checks of the arguments that only it takes, for a layer that must refuse them before it stores any key.
void refuse_bad_picks(const IndexerInputs& inputs, std::int64_t wanted_k, const TopkOutputs& outputs,
                      bool has_workspace, const Context& context) {
  constexpr const char* kCall = "index_topk";
  const int k = check_range(kCall, "k", wanted_k, 1, kMaxK);
  const bool has_indptr = inputs.q_indptr.given();
  const bool is_decode =
      !has_indptr && !inputs.prefix_groups.given() && !inputs.candidates.given() && !outputs.out_candidates.given();
  check_options(kCall, inputs, k, outputs,
                static_cast<int>(has_indptr ? inputs.q_indptr.shape[0] - 1 : inputs.q.shape[0]));
  check_topk_outputs(kCall, inputs, k, outputs);
  Tensor workspace;
  if (has_workspace) {
    const Device device = inputs.q.device;
    workspace = check_workspace(
        kCall, context, is_decode ? decode_workspace_bytes(device, k) : index_topk_workspace_bytes(device, k), k);
  }
  check_apart_from_inputs(kCall, inputs,
                          {{"out", outputs.out},
                           {"out_positions", outputs.out_positions},
                           {"out_candidates", outputs.out_candidates},
                           {"workspace", workspace}});
}

void check_picks(Call& call) {
  const IndexerInputs inputs{.q = call.input("q"),
                             .cache = call.input("cache"),
                             .block_table = call.indices("block_table"),
                             .q_indptr = call.optional_indices("q_indptr"),
                             .table_rows = call.optional_indices("table_rows"),
                             .prefix_groups = call.optional_indices("prefix_groups"),
                             .candidates = call.optional_indices("candidates")};
  const std::int64_t k = call.integer("k");
  const TopkOutputs outputs{.out = call.input("out"),
                            .out_positions = call.optional_input("out_positions"),
                            .out_candidates = call.optional_input("out_candidates")};
  call.run(refuse_bad_picks, inputs, k, outputs, call.unwritten_workspace());
}

PyObject* workspace_bytes(Arguments& arguments) {
  const Device device = arguments.device();
  const std::int64_t k = arguments.integer();
  const bool is_decode = arguments.flag();
  const std::size_t bytes = is_decode ? decode_workspace_bytes(device, k) : index_topk_workspace_bytes(device, k);
  return to_python(static_cast<std::int64_t>(bytes));
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_CALL(index_topk)
KVSIEVE_FFI_CALL(index_topk_pooled)
KVSIEVE_FFI_CALL(index_topk_blocks)
KVSIEVE_FFI_CALL(index_scores)
KVSIEVE_FFI_CALL(index_topk_flat)
KVSIEVE_FFI_CALL(index_scores_flat)
KVSIEVE_FFI_CALL(find_prefix_groups)
KVSIEVE_FFI_CALL(check_picks)
KVSIEVE_FFI_EXPORT(workspace_bytes)

// The functions that python/kvsieve/_ops.py calls. Each reads its arguments in the order that they are passed there.
#include <bit>
#include <cstdint>

#include "binding/ffi.h"
#include "common/call_checks.h"
#include "common/checks.h"
#include "common/paged_cache.h"
#include "common/token_formats.h"
#include "indexer/arguments.h"
#include "kvsieve/kvsieve.h"

namespace kvsieve::ffi {
namespace {

IndexerInputs indexer_inputs(Arguments& arguments) {
  return {.q = arguments.tensor(),
          .cache = arguments.tensor(),
          .weights = arguments.tensor(),
          .seq_lens = arguments.tensor(),
          .block_table = arguments.tensor(),
          .q_indptr = arguments.tensor(),
          .table_rows = arguments.tensor(),
          .max_seq_len = arguments.optional_integer(),
          .q_scales = arguments.tensor(),
          .layout = arguments.layout()};
}

FlatIndexerInputs flat_indexer_inputs(Arguments& arguments) {
  return {.q = arguments.tensor(),
          .keys = arguments.tensor(),
          .scales = arguments.tensor(),
          .weights = arguments.tensor(),
          .starts = arguments.tensor(),
          .ends = arguments.tensor(),
          .max_seq_len = arguments.optional_integer(),
          .q_scales = arguments.tensor()};
}

// C++ callers pass a workspace as a pointer and a size, so the checks that only a tensor needs are here.
Context context_with_workspace(Arguments& arguments, const Tensor& first, const char* first_name = "q") {
  const Tensor workspace = arguments.tensor();
  Context context = arguments.context(first.device);
  if (workspace.given()) {
    const Argument owner(arguments.call(), first_name, first);
    owner.sibling("workspace", workspace).dtype({DType::kUInt8}).shape({"bytes"}).contiguous_from(0);
    context.workspace = workspace.data;
    context.workspace_bytes = workspace.shape[0];
  }
  return context;
}

// The same, and then the address and size of fresh memory, which stands in for a workspace that is left out.
Context context_with_scratch(Arguments& arguments, const Tensor& first, const char* first_name = "q") {
  Context context = context_with_workspace(arguments, first, first_name);
  if (const std::int64_t address = arguments.integer(); address != 0) {
    context.workspace = std::bit_cast<void*>(address);
    context.workspace_bytes = arguments.integer();
    context.workspace_is_clean = false;
  }
  return context;
}

TVMFFIAny index_topk(Arguments& arguments) {
  IndexerInputs inputs = indexer_inputs(arguments);
  inputs.prefix_groups = arguments.tensor();
  const std::int64_t k = arguments.integer();
  const TopkOutputs outputs{arguments.tensor(), arguments.tensor(), arguments.tensor()};
  const Context context = context_with_scratch(arguments, inputs.q);
  kvsieve::index_topk(inputs, k, outputs, context);
  return none();
}

TVMFFIAny find_prefix_groups(Arguments& arguments) {
  const PrefixInputs inputs{arguments.tensor(), arguments.tensor(), arguments.integer(), arguments.tensor()};
  const Tensor out = arguments.tensor();
  kvsieve::find_prefix_groups(inputs, out, arguments.context(inputs.seq_lens.device));
  return none();
}

// index_topk's checks of the arguments that only it takes, for a layer that must refuse them before it stores any key.
TVMFFIAny check_picks(Arguments& arguments) {
  constexpr const char* kCall = "index_topk";
  const IndexerInputs inputs{
      .q = arguments.tensor(), .q_indptr = arguments.tensor(), .prefix_groups = arguments.tensor()};
  const int k = check_range(kCall, "k", arguments.integer(), 1, kMaxK);
  const bool has_indptr = inputs.q_indptr.given();
  const bool is_decode = !has_indptr && !inputs.prefix_groups.given();
  check_prefix_groups(kCall, inputs, has_indptr ? inputs.q_indptr.shape[0] - 1 : inputs.q.shape[0]);
  check_topk_outputs(kCall, inputs, k, {arguments.tensor(), arguments.tensor()});
  const Context context = context_with_workspace(arguments, inputs.q);
  if (arguments.integer() != 0) {
    const Device device = inputs.q.device;
    check_workspace(kCall, context,
                    is_decode ? decode_workspace_bytes(device, k) : index_topk_workspace_bytes(device, k), k);
  }
  return none();
}

TVMFFIAny index_scores(Arguments& arguments) {
  const IndexerInputs inputs = indexer_inputs(arguments);
  const bool clean = arguments.integer() != 0;
  const Tensor out = arguments.tensor();
  kvsieve::index_scores(inputs, out, clean, context_with_workspace(arguments, inputs.q));
  return none();
}

TVMFFIAny index_topk_flat(Arguments& arguments) {
  FlatIndexerInputs inputs = flat_indexer_inputs(arguments);
  inputs.offsets = arguments.tensor();
  const std::int64_t k = arguments.integer();
  const FlatTopkOutputs outputs{arguments.tensor(), arguments.tensor()};
  const Context context = context_with_scratch(arguments, inputs.q);
  kvsieve::index_topk_flat(inputs, k, outputs, context);
  return none();
}

TVMFFIAny index_scores_flat(Arguments& arguments) {
  const FlatIndexerInputs inputs = flat_indexer_inputs(arguments);
  const bool clean = arguments.integer() != 0;
  const Tensor out = arguments.tensor();
  kvsieve::index_scores_flat(inputs, out, clean, context_with_workspace(arguments, inputs.q));
  return none();
}

TVMFFIAny topk(Arguments& arguments) {
  const SelectionInputs inputs{.scores = arguments.tensor(),
                               .lengths = arguments.tensor(),
                               .starts = arguments.tensor(),
                               .block_table = arguments.tensor(),
                               .page_size = arguments.integer(),
                               .table_rows = arguments.tensor(),
                               .table_starts = arguments.tensor(),
                               .offsets = arguments.tensor(),
                               .fill = arguments.integer() != 0};
  const std::int64_t k = arguments.integer();
  const SelectionOutputs outputs{arguments.tensor(), arguments.tensor()};
  const Context context = context_with_scratch(arguments, inputs.scores, "scores");
  kvsieve::topk(inputs, k, outputs, context);
  return none();
}

MinimaxInputs minimax_inputs(Arguments& arguments) {
  return {.score = arguments.tensor(), .seq_lens = arguments.tensor(), .block_size = arguments.integer()};
}

TVMFFIAny minimax_decode_topk(Arguments& arguments) {
  const MinimaxInputs inputs = minimax_inputs(arguments);
  const std::int64_t k = arguments.integer();
  const Tensor out = arguments.tensor();
  kvsieve::minimax_decode_topk(inputs, k, out, context_with_scratch(arguments, inputs.score, "score"));
  return none();
}

TVMFFIAny minimax_decode_topk_page_table(Arguments& arguments) {
  const MinimaxInputs inputs = minimax_inputs(arguments);
  const MinimaxPaging paging{arguments.tensor(), arguments.tensor(), arguments.integer()};
  const std::int64_t k = arguments.integer();
  const MinimaxPageOutputs outputs{arguments.tensor(), arguments.tensor()};
  kvsieve::minimax_decode_topk_page_table(inputs, paging, k, outputs,
                                          context_with_scratch(arguments, inputs.score, "score"));
  return none();
}

TVMFFIAny mla_attention(Arguments& arguments) {
  const AttentionInputs inputs{.q_nope = arguments.tensor(),
                               .q_pe = arguments.tensor(),
                               .ckv = arguments.tensor(),
                               .kpe = arguments.tensor(),
                               .q_indptr = arguments.tensor(),
                               .kv_indptr = arguments.tensor(),
                               .kv_indices = arguments.tensor(),
                               .kv_lens = arguments.tensor(),
                               .table_rows = arguments.tensor(),
                               .sm_scale = arguments.real(),
                               .causal = arguments.integer() != 0,
                               .batch_invariant = arguments.integer() != 0,
                               .natural_lse = arguments.integer() != 0};
  const AttentionOutputs outputs{arguments.tensor(), arguments.tensor()};
  const Context context = context_with_scratch(arguments, inputs.q_nope, "q_nope");
  kvsieve::mla_attention(inputs, outputs, context);
  return none();
}

SparseKeys sparse_keys(Arguments& arguments) {
  return {.ckv = arguments.tensor(),
          .kpe = arguments.tensor(),
          .slots = arguments.tensor(),
          .slot_counts = arguments.tensor()};
}

TVMFFIAny sparse_mla_attention(Arguments& arguments) {
  const SparseAttentionInputs inputs{.q_nope = arguments.tensor(),
                                     .q_pe = arguments.tensor(),
                                     .keys = sparse_keys(arguments),
                                     .extra = sparse_keys(arguments),
                                     .sink = arguments.tensor(),
                                     .sm_scale = arguments.real(),
                                     .batch_invariant = arguments.integer() != 0,
                                     .natural_lse = arguments.integer() != 0};
  const SparseAttentionOutputs outputs{arguments.tensor(), arguments.tensor(), arguments.tensor()};
  const Context context = context_with_scratch(arguments, inputs.q_nope, "q_nope");
  kvsieve::sparse_mla_attention(inputs, outputs, context);
  return none();
}

TVMFFIAny merge_states(Arguments& arguments) {
  const MergeInputs inputs{arguments.tensor(), arguments.tensor(), arguments.integer() != 0};
  const AttentionOutputs outputs{arguments.tensor(), arguments.tensor()};
  kvsieve::merge_states(inputs, outputs, arguments.context(inputs.v.device));
  return none();
}

TVMFFIAny gather_keys(Arguments& arguments) {
  const GatherInputs inputs{.cache = arguments.tensor(),
                            .block_table = arguments.tensor(),
                            .key_indptr = arguments.tensor(),
                            .table_rows = arguments.tensor(),
                            .layout = arguments.layout()};
  const Tensor keys = arguments.tensor();
  const Tensor scales = arguments.tensor();
  kvsieve::gather_keys(inputs, keys, scales, arguments.context(inputs.cache.device));
  return none();
}

TVMFFIAny store_keys(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor keys = arguments.tensor();
  const Tensor slots = arguments.tensor();
  const ScaleRounding rounding = arguments.scale_rounding();
  const CacheLayout cache_layout = arguments.layout();
  kvsieve::store_keys(cache, keys, slots, rounding, arguments.context(cache.device), cache_layout);
  return none();
}

TVMFFIAny store_mla_tokens(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor ckv = arguments.tensor();
  const Tensor kpe = arguments.tensor();
  const Tensor slots = arguments.tensor();
  const ScaleRounding rounding = arguments.scale_rounding();
  kvsieve::store_mla_tokens(cache, ckv, kpe, slots, rounding, arguments.context(cache.device));
  return none();
}

TVMFFIAny read_pages(Arguments& arguments) {
  const Tensor cache = arguments.tensor();
  const Tensor page_ids = arguments.tensor();
  kvsieve::read_pages(cache, page_ids, arguments.context(cache.device));
  return none();
}

TVMFFIAny check_cache_size(Arguments& arguments) {
  const std::int64_t num_pages = arguments.integer();
  cache_shape(num_pages, arguments.integer());
  return none();
}

TVMFFIAny check_mla_cache_size(Arguments& arguments) {
  const std::int64_t num_pages = arguments.integer();
  mla_cache_view(num_pages, arguments.integer());
  return none();
}

TVMFFIAny workspace_bytes(Arguments& arguments) {
  const Device device = arguments.device();
  const std::int64_t k = arguments.integer();
  const bool is_decode = arguments.integer() != 0;
  const std::size_t bytes = is_decode ? decode_workspace_bytes(device, k) : index_topk_workspace_bytes(device, k);
  return to_any(static_cast<std::int64_t>(bytes));
}

TVMFFIAny topk_workspace_bytes(Arguments& arguments) {
  const Device device = arguments.device();
  const std::int64_t num_rows = arguments.integer();
  const std::int64_t width = arguments.integer();
  const std::size_t bytes = kvsieve::topk_workspace_bytes(device, num_rows, width, arguments.integer());
  return to_any(static_cast<std::int64_t>(bytes));
}

TVMFFIAny attention_workspace_bytes(Arguments& arguments) {
  return to_any(static_cast<std::int64_t>(kvsieve::attention_workspace_bytes(arguments.device())));
}

TVMFFIAny backend(Arguments& arguments) { return to_any(backend_name(arguments.device())); }
TVMFFIAny version(Arguments& /*arguments*/) { return to_any(build_info().version); }
TVMFFIAny cuda_version(Arguments& /*arguments*/) { return to_any(build_info().cuda_version); }
TVMFFIAny cpu_simd(Arguments& /*arguments*/) { return to_any(cpu_simd_name()); }
TVMFFIAny max_rows(Arguments& /*arguments*/) { return to_any(kMaxRows); }
TVMFFIAny max_requests(Arguments& /*arguments*/) { return to_any(kMaxRequests); }
TVMFFIAny max_k(Arguments& /*arguments*/) { return to_any(kMaxK); }
TVMFFIAny max_block_size(Arguments& /*arguments*/) { return to_any(kMaxBlockSize); }
TVMFFIAny max_queries(Arguments& /*arguments*/) { return to_any(kMaxQueries); }
TVMFFIAny max_merge_dim(Arguments& /*arguments*/) { return to_any(kMaxMergeDim); }
TVMFFIAny latent_dim(Arguments& /*arguments*/) { return to_any(kLatentDim); }
TVMFFIAny fp8_key_bytes(Arguments& /*arguments*/) { return to_any(kFp8KeyBytes); }
TVMFFIAny fp4_key_bytes(Arguments& /*arguments*/) { return to_any(kFp4KeyBytes); }
TVMFFIAny v32_token_bytes(Arguments& /*arguments*/) { return to_any(V32Token::kBytes); }
TVMFFIAny v4_token_bytes(Arguments& /*arguments*/) { return to_any(V4Token::kBytes); }
TVMFFIAny v4_value_bytes(Arguments& /*arguments*/) { return to_any(V4Token::kValueBytes); }

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(index_topk)
KVSIEVE_FFI_EXPORT(find_prefix_groups)
KVSIEVE_FFI_EXPORT(check_picks)
KVSIEVE_FFI_EXPORT(index_scores)
KVSIEVE_FFI_EXPORT(index_topk_flat)
KVSIEVE_FFI_EXPORT(index_scores_flat)
KVSIEVE_FFI_EXPORT(topk)
KVSIEVE_FFI_EXPORT(minimax_decode_topk)
KVSIEVE_FFI_EXPORT(minimax_decode_topk_page_table)
KVSIEVE_FFI_EXPORT(mla_attention)
KVSIEVE_FFI_EXPORT(sparse_mla_attention)
KVSIEVE_FFI_EXPORT(merge_states)
KVSIEVE_FFI_EXPORT(gather_keys)
KVSIEVE_FFI_EXPORT(store_keys)
KVSIEVE_FFI_EXPORT(store_mla_tokens)
KVSIEVE_FFI_EXPORT(read_pages)
KVSIEVE_FFI_EXPORT(check_cache_size)
KVSIEVE_FFI_EXPORT(check_mla_cache_size)
KVSIEVE_FFI_EXPORT(workspace_bytes)
KVSIEVE_FFI_EXPORT(topk_workspace_bytes)
KVSIEVE_FFI_EXPORT(attention_workspace_bytes)
KVSIEVE_FFI_EXPORT(backend)
KVSIEVE_FFI_EXPORT(version)
KVSIEVE_FFI_EXPORT(cuda_version)
KVSIEVE_FFI_EXPORT(cpu_simd)
KVSIEVE_FFI_EXPORT(max_rows)
KVSIEVE_FFI_EXPORT(max_requests)
KVSIEVE_FFI_EXPORT(max_k)
KVSIEVE_FFI_EXPORT(max_block_size)
KVSIEVE_FFI_EXPORT(max_queries)
KVSIEVE_FFI_EXPORT(max_merge_dim)
KVSIEVE_FFI_EXPORT(latent_dim)
KVSIEVE_FFI_EXPORT(fp8_key_bytes)
KVSIEVE_FFI_EXPORT(fp4_key_bytes)
KVSIEVE_FFI_EXPORT(v32_token_bytes)
KVSIEVE_FFI_EXPORT(v4_token_bytes)
KVSIEVE_FFI_EXPORT(v4_value_bytes)

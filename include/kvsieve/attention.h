// Absorbed multi-head latent attention over a paged cache, dense or sparse, and the merge of partial results.
//
//   logit[t, h, s] = sm_scale * (q_nope[t, h, :] . ckv[s, :] + q_pe[t, h, :] . kpe[s, :])
//   out[t, h, :]   = sum over s of softmax(logit[t, h, :])[s] * ckv[s, :]
//   lse[t, h]      = log2(sum over s of exp(logit[t, h, s]))
#pragma once

#include <cstddef>
#include <optional>

#include "kvsieve/context.h"
#include "kvsieve/limits.h"
#include "kvsieve/mla_cache.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// All on one device. Queries and 16-bit keys are all bfloat16 or all float16, and indices are int32 or int64.
struct AttentionInputs {
  Tensor q_nope{};  // [rows, heads, 512]
  Tensor q_pe{};    // [rows, heads, 64]; left out for V4's packed cache
  // [pages, page_size, 512] or [pages, page_size, 1, 512]; or a packed FP8 cache (kvsieve/mla_cache.h), which needs
  // bfloat16 queries
  Tensor ckv{};
  Tensor kpe{};  // as a 16-bit ckv, with 64 values; left out for a packed cache

  // Optional, [requests + 1]: request b owns rows q_indptr[b] .. q_indptr[b + 1]. Without it each row is a request.
  Tensor q_indptr{};
  // [requests + 1]: request b's pages are kv_indices[kv_indptr[b] .. kv_indptr[b + 1]]. Left out for a block table.
  Tensor kv_indptr{};
  Tensor kv_indices{};  // a list of page ids, or a block table [requests, pages]
  Tensor kv_lens{};     // [requests], in keys. Only a list of pages of one key may leave it out.
  // Optional, for a table, [requests]: request b uses line table_rows[b] of a table with any number of lines.
  Tensor table_rows{};

  double sm_scale = 0.0;  // must be set: positive and finite
  // Whether a request's last row sees all of its keys, and each row before it one key fewer.
  bool causal = true;
  // Whether a row's bits must not depend on the rest of the batch. A GPU then never splits a row.
  bool batch_invariant = false;
  bool natural_lse = false;  // base e instead of base 2
};

// A row that sees no key gets zeros and -inf.
struct AttentionOutputs {
  Tensor out{};  // [rows, heads, 512] in the dtype of the inputs; for merge_states, [rows, heads, dim]
  Tensor lse{};  // float32 [rows, heads]
};

// On CUDA it needs a workspace.
void mla_attention(const AttentionInputs& inputs, const AttentionOutputs& outputs, const Context& context = {});

// A cache, and the slots in it that each row attends to.
struct SparseKeys {
  Tensor ckv{};  // as in AttentionInputs
  Tensor kpe{};  // as in AttentionInputs. Left out for a packed cache, and for keys of 512 values.
  // [rows, k] or [rows, 1, k], each page * page_size + offset. One outside the cache, such as -1, is unseen, and one
  // that is repeated counts each time.
  Tensor slots{};
  Tensor slot_counts{};                    // optional, [rows]: only so many of a row's first slots count
  std::optional<MlaCacheFormat> format{};  // of a packed cache whose width does not tell it
};

// All on one device. Queries and 16-bit keys are all bfloat16 or all float16, and indices are int32 or int64.
struct SparseAttentionInputs {
  Tensor q_nope{};  // [rows, heads, 512]
  Tensor q_pe{};    // [rows, heads, 64]; left out for keys of 512 values
  SparseKeys keys{};
  // Optional: more keys for the same softmax, with a page size of their own. Both caches have one format, or any two of
  // DeepSeek-V4.1's.
  SparseKeys extra{};
  // Optional, float32 [heads], in base e: a logit that takes its share of the softmax and has no value. The lse and the
  // largest logits leave it out.
  Tensor sink{};

  double sm_scale = 0.0;  // must be set: positive and finite
  bool batch_invariant = false;
  bool natural_lse = false;
};

// A row that sees no key gets zeros, -inf and -inf.
struct SparseAttentionOutputs {
  Tensor out{};         // [rows, heads, 512] in the dtype of the queries
  Tensor lse{};         // float32 [rows, heads]
  Tensor max_logits{};  // optional, float32 [rows, heads]: the largest logit, in the unit of `lse`
};

// Attention of each row over its own slots. On CUDA it needs a workspace.
void sparse_mla_attention(const SparseAttentionInputs& inputs, const SparseAttentionOutputs& outputs,
                          const Context& context = {});

// The workspace that mla_attention and sparse_mla_attention need, whatever the batch; 0 on the CPU.
std::size_t attention_workspace_bytes(Device device);

// Results of attention over disjoint sets of keys.
struct MergeInputs {
  Tensor v{};                // float32, float16 or bfloat16 [rows, states, heads, dim]; dim is a multiple of 4
  Tensor s{};                // float32 [rows, states, heads]: each state's lse. A state with -inf or +inf is left out.
  bool natural_lse = false;  // whether `s` and the lse that is written are in base e
};

// Writes the result of attention over all of the states' keys.
void merge_states(const MergeInputs& inputs, const AttentionOutputs& outputs, const Context& context = {});

}  // namespace kvsieve

// Sparse grouped-query attention, as MiniMax-M3 and Qwen have it. Query head h reads key head h / (heads / key heads):
//
//   out[t, h] = sum over picked s of softmax(sm_scale * k_scale * q[t, h] . keys[s])[s] * v_scale * values[s]
#pragma once

#include <cstdint>

#include "kvsieve/attention.h"
#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// Turns a float8 cache's numbers into its keys or its values.
struct CacheScale {
  double value = 1.0;
  Tensor tensor{};  // in place of `value`: float32 [1] or [key heads], on the call's device
};

// All on one device. The last dimension of each is contiguous, and on CUDA every vector is aligned to 16 bytes.
struct GqaInputs {
  Tensor q{};       // bfloat16 or float16 [rows, heads, 128 or 256]
  Tensor keys{};    // [pages, page_size, key heads, 128 or 256], in the dtype of q or in float8_e4m3fn
  Tensor values{};  // like `keys`
  CacheScale k_scale{};
  CacheScale v_scale{};
  double sm_scale = 0.0;  // must be set: positive and finite
  bool batch_invariant = false;
  bool natural_lse = false;
};

// Indices are int32 or int64. One outside the cache, such as -1, is unseen, and one that is repeated counts each time.
struct PickedSlots {
  Tensor slots{};        // [rows, k] for all key heads, or [rows, key heads, k]; each is page * page_size + offset
  Tensor slot_counts{};  // optional, [rows]: only so many of a row's first slots count
};

// Block b is a row's positions from b * block_size on, as far as it sees them. The page size is a power of two.
struct PickedBlocks {
  Tensor blocks{};  // [rows, k] or [rows, key heads, k], in any order and with -1 anywhere
  std::int64_t block_size = 0;
  Tensor seq_lens{};  // these four are as in IndexerInputs
  Tensor block_table{};
  Tensor q_indptr{};
  Tensor table_rows{};
};

// `out` is like q. On CUDA both need the workspace of attention_workspace_bytes.
void sparse_attention(const GqaInputs& inputs, const PickedSlots& picks, const AttentionOutputs& outputs,
                      const Context& context = {});
void block_sparse_attention(const GqaInputs& inputs, const PickedBlocks& picks, const AttentionOutputs& outputs,
                            const Context& context = {});

}  // namespace kvsieve

// The indexer: scores the keys that each query row sees in a paged cache or a flat array, and keeps the best.
//
//   score[t, s] = scale[s] * sum over h of weights[t, h] * relu(q[t, h, :] . key[s, :])
//
// FP4 scales apply inside the dot product instead. Keys may also have no scales: a cache [pages, page_size, 128 or 256]
// or flat keys [n, 128 or 256] of bfloat16 or E4M3, with q in the same dtype. On CUDA they are aligned to 16 bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/limits.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// How many are picked at each end of a row whatever they score. They count within k.
struct Keep {
  std::int64_t first = 0;
  std::int64_t last = 0;
};

// All on one device. Lengths, tables and indices are int32 or int64.
struct IndexerInputs {
  Tensor q{};            // E4M3 or e4m3fnuz [rows, heads, 128]; for FP4, int8 or uint8 [rows, heads, 64]
  Tensor cache{};        // in the format of q; see kvsieve/cache.h
  Tensor weights{};      // float32, float16 or bfloat16 [rows, heads]; ones if left out
  Tensor seq_lens{};     // [rows]: the number of keys that each row sees
  Tensor block_table{};  // [requests, pages]: page ids

  // Optional, [requests + 1]: request b owns rows q_indptr[b] .. q_indptr[b + 1]. Without it each row is a request.
  Tensor q_indptr{};
  // Optional, [requests]: request b uses line table_rows[b] of a table with any number of lines.
  Tensor table_rows{};
  // For index_topk a hint that sizes the launch and never changes a result. For index_scores the output's width.
  std::optional<std::int64_t> max_seq_len{};

  Tensor q_scales{};  // given for FP4 alone: int32 [rows, heads], four UE8M0 bytes each
  CacheLayout layout = CacheLayout::kPlain;

  // Optional, int32 [requests, 2], from find_prefix_groups. With it a GPU reads shared pages once for several rows, in
  // index_topk without q_indptr. It never changes a result, whatever it holds.
  Tensor prefix_groups{};

  // Optional, for index_topk, [rows, n]: a row sees only the keys of these blocks, each once. They come in any order,
  // and -1 is skipped. Block b is the candidate_size positions from b * candidate_size on.
  Tensor candidates{};
  std::int64_t candidate_size = 8;  // a power of two

  Keep keep{};  // keys, for index_topk without candidate blocks; or blocks, for index_topk_blocks
};

// Each is [rows, k]: a row's picks in ascending position, packed at the front.
struct TopkOutputs {
  Tensor out{};            // int32 slots, page * page_size + offset; then -1
  Tensor out_positions{};  // optional, int32; then -1
  Tensor out_scores{};     // optional, float32; then -inf

  // Optional, int32 [rows, n], and not together with `candidates`: a row's last block and the n - 1 others with the
  // highest maximum, ascending; then -1.
  Tensor out_candidates{};
};

// Picks each row's k best keys, exactly. Equal scores go to the lower position. On CUDA it needs a workspace.
void index_topk(const IndexerInputs& inputs, std::int64_t k, const TopkOutputs& outputs, const Context& context = {});

inline constexpr int kMaxPoolSize = 64;

// A cache with one key for each pool of tokens.
struct Pooling {
  std::int64_t pool_size = 0;  // 2 to kMaxPoolSize
  // Optional, with the lines of block_table: the pages of the tokens. A token whose page id gives no slot becomes -1.
  Tensor token_table{};
  std::int64_t token_page_size = 64;
};

// index_topk on pooled keys. seq_lens, which errors call token_lens, and max_seq_len count tokens, and a row sees the
// keys of its full pools. `out` is int32 [rows, (k + 1) * pool_size - 1]: the tokens of the k best pools and of the
// open pool, ascending; then -1. They are positions, or slots with a token_table. It needs index_topk's workspace.
void index_topk_pooled(const IndexerInputs& inputs, std::int64_t k, const Pooling& pooling, const Tensor& out,
                       const Context& context = {});

inline constexpr int kMaxBlockHeads = 16;
inline constexpr int kMinScoredBlockSize = 32;

// Picks each head's k best blocks of keys without scales, where a block scores the maximum of q[t, h] . key. There are
// no weights, and `keep` counts blocks. block_size is a power of two. `out` is int32 [rows, heads, k]: the blocks,
// ascending; then -1. It needs index_topk's workspace.
void index_topk_blocks(const IndexerInputs& inputs, std::int64_t k, std::int64_t block_size, const Tensor& out,
                       const Context& context = {});

// The workspace that index_topk and index_topk_flat need for any k up to this one, whatever the batch; 0 on the CPU.
std::size_t index_topk_workspace_bytes(Device device, std::int64_t k = kMaxK);

// The smaller workspace that is enough for index_topk without q_indptr, prefix_groups, keep and candidate blocks.
std::size_t decode_workspace_bytes(Device device, std::int64_t k = kMaxK);

// Writes every score to `out`, float32 [rows, max_seq_len or else pages * page_size]. Keys that a row does not see are
// -inf, or undefined without `clean`.
void index_scores(const IndexerInputs& inputs, const Tensor& out, bool clean = true, const Context& context = {});

// Keys in one array, of which each row sees a run. Members that IndexerInputs has too are the same.
struct FlatIndexerInputs {
  Tensor q{};
  Tensor keys{};    // in the dtype of q, [n, 128]; for FP4, int8 or uint8 [n, 64]
  Tensor scales{};  // float32 [n]; for FP4, int32 [n]
  Tensor weights{};
  Tensor starts{};  // [rows]: row t sees keys starts[t] .. ends[t], and its positions count from starts[t]
  Tensor ends{};    // [rows]

  Tensor offsets{};  // optional, [rows]: index_topk_flat adds them to its picks
  std::optional<std::int64_t> max_seq_len{};
  Tensor q_scales{};
};

// Each is [rows, k]: a row's picks in ascending position, packed at the front.
struct FlatTopkOutputs {
  Tensor out{};         // int32 positions, plus the row's offset; then -1
  Tensor out_scores{};  // optional, float32; then -inf
};

// index_topk on flat keys.
void index_topk_flat(const FlatIndexerInputs& inputs, std::int64_t k, const FlatTopkOutputs& outputs,
                     const Context& context = {});

// index_scores on flat keys. `out` is float32 [rows, n], with each key in its own column. With max_seq_len it is
// [rows, max_seq_len], with column 0 at the row's start.
void index_scores_flat(const FlatIndexerInputs& inputs, const Tensor& out, bool clean = true,
                       const Context& context = {});

}  // namespace kvsieve

// From a layer's projections to what index_topk and attention take. Each call is one launch and needs no workspace.
//
// All tensors of a call are on one device. "Floats" are float32, float16 or bfloat16, and indices are int32 or int64.
// `positions` [rows] holds each row's place in its request. A row whose position is negative is padding: it stores
// nothing and sees no key. A position past the RoPE table or the block table is an error; see check_errors.
#pragma once

#include <cstdint>
#include <optional>

#include "kvsieve/cache.h"
#include "kvsieve/context.h"
#include "kvsieve/mla_cache.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

inline constexpr int kCompressionRatio = 4;  // the tokens for each of DeepSeek-V4's index keys
inline constexpr int kMaxTokensPerKey = 128;

// What queries and keys both go through: RoPE on 64 of their values, then the Hadamard transform.
//
// They have 128 values. Without scales they may have 256, as Qwen4's do, and then take neither `last`, `hadamard`,
// `v41_rounding` nor a LayerNorm.
struct Rotation {
  // float32 [positions, 32, 2]: each pair's cosine and sine. It is contiguous, or has strides of 64, 1 and 32.
  // Without a table there is no RoPE.
  Tensor table{};
  bool interleaved = false;  // pairs are neighbours, and not 32 apart
  bool last = false;         // RoPE turns the last 64 values, and not the first
  bool hadamard = true;
  // As DeepSeek-V4.1: values are rounded to bfloat16 after the norm and after RoPE, and FP4 scales go down to 2^-126.
  // It goes with neither the Hadamard transform nor a compressor.
  bool v41_rounding = false;
};

// LayerNorm, or without a bias RMSNorm.
struct Norm {
  Tensor weight{};  // float32 [128]
  Tensor bias{};    // optional, float32 [128]
  double eps = 1e-6;
  bool unit_offset = false;  // the gain is 1 + weight, as in Qwen and MiniMax-M3
};

struct QueryInputs {
  Tensor q{};                            // floats [rows, heads, 128]
  Tensor weights{};                      // optional, floats [rows, heads]; by default ones
  std::optional<double> weight_scale{};  // by default (128 * heads)^-0.5
  ScaleRounding rounding = ScaleRounding::kNone;
  std::int64_t tokens_per_key = 1;  // a power of two up to kMaxTokensPerKey
  Tensor q_indptr{};  // optional, for prepare_queries: rows of no request are padding, whatever their positions
  Norm norm{};        // optional, an RMSNorm of each head before RoPE
  // For prepare_queries and a cache without scales: its dtype, bfloat16 or E4M3.
  std::optional<DType> unscaled{};
};

// All contiguous.
struct PreparedQueries {
  Tensor q{};         // E4M3 [rows, heads, 128], or unscaled also bfloat16; for FP4, int8 or uint8 [rows, heads, 64]
  Tensor q_scales{};  // given for FP4 alone: int32 [rows, heads]
  Tensor weights{};   // float32 [rows, heads]: the weights, times weight_scale and an FP8 query's scale
  Tensor seq_lens{};  // int32 [rows]: (position + 1) / tokens_per_key
};

// DeepSeek-V4's compressor. Key i pools the first halves of tokens 4i - 4 .. 4i - 1 and the second halves of tokens
// 4i .. 4i + 3, by a softmax of their gates for each channel. A request's rows must have consecutive positions.
struct Compressor {
  Tensor position_bias{};  // float32 [4, 256], added to the gates by position mod 4
  // [lines, n, 512] in the dtype of the keys, n a power of two from 8 to 65,536: each request's last n tokens, and
  // which those are. It needs no clearing, and a request may go back by n - 7 tokens from the furthest that it has
  // reached. A request that needs tokens which its line does not hold is an error; see check_errors.
  Tensor state{};
  Tensor state_rows{};  // optional, [requests]: each request's line of `state`; by default, its line of the table
  // Optional, [requests]: the leading tokens whose keys the cache holds already. Those keys are not stored, and the
  // request may start on a fresh line, four tokens before the first key that is.
  Tensor prefix_lens{};
};

// How a compressor makes an index key. The last two pool a key's own r tokens, for a power of two from 4 to 128. Their
// state is [lines, n, a token's values] with n >= r, and a request may go back by n - r tokens.
enum class KeyPooling : std::uint8_t {
  kOverlapping,  // DeepSeek-V4's, as Compressor describes it
  // GLM-5.3-Flash's. A token is 128 values and their gates, and position_bias is [r, 128]. The norm is that of each
  // token's values, and the key gets none.
  kGated,
  kMean,  // Qwen's. A token has only values, and there is no position_bias.
};

// The table, q_indptr and table_rows are as in IndexerInputs. Without a compressor, `slots` may take their place.
struct KeyInputs {
  Tensor cache{};  // as in IndexerInputs. E4M3 without scales saturates at 448.
  Tensor keys{};   // floats [rows, 128]; with a compressor [rows, 512], a token's 256 values and then its 256 gates
  Tensor block_table{};
  Tensor q_indptr{};
  Tensor table_rows{};
  Norm norm{};
  std::optional<Compressor> compressor{};
  ScaleRounding rounding = ScaleRounding::kNone;
  CacheLayout layout = CacheLayout::kPlain;
  Tensor slots{};  // [rows]; one outside the cache, such as -1, stores nothing
  // By default kCompressionRatio with a compressor, and otherwise 1. A key is stored by the row of its last token, and
  // has the RoPE of its first.
  std::optional<std::int64_t> tokens_per_key{};
  KeyPooling pooling = KeyPooling::kOverlapping;
};

// Rotates and quantises the queries, and scales the weights.
void prepare_queries(const Tensor& positions, const Rotation& rotation, const QueryInputs& queries,
                     const PreparedQueries& out, const Context& context = {});

// Pools the keys if there is a compressor, then normalises, rotates, quantises and stores them.
void prepare_keys(const Tensor& positions, const Rotation& rotation, const KeyInputs& keys,
                  const Context& context = {});

// Both at once. The queries and the keys have the same dtype, and the queries get the cache's format.
void prepare_step(const Tensor& positions, const Rotation& rotation, const QueryInputs& queries, const KeyInputs& keys,
                  const PreparedQueries& out, const Context& context = {});

// The queries and the tokens have one dtype. The table, q_indptr, table_rows and slots are as in KeyInputs.
struct MlaInputs {
  Tensor q_pe{};  // floats [rows, heads, 64]
  Tensor ckv{};   // [rows, 512]
  Tensor kpe{};   // [rows, 64]. Left out for a cache of 512 values a token, whose last 64 then get the RoPE.
  // Packed (kvsieve/mla_cache.h), or float16 or bfloat16 [pages, page_size, 576 or 512].
  Tensor cache{};
  Tensor kpe_cache{};  // optional, beside a 16-bit cache of 512 values: [pages, page_size, 64]
  Tensor block_table{};
  Tensor q_indptr{};
  Tensor table_rows{};
  Tensor slots{};
  Tensor norm_weight{};  // floats [512], for the RMSNorm of ckv. Without it there is no norm.
  double eps = 1e-6;
  Tensor table{};           // as in Rotation
  bool interleaved = true;  // pairs are neighbours, and not 32 apart
  ScaleRounding rounding = ScaleRounding::kNone;
  std::optional<MlaCacheFormat> format{};  // of a packed cache whose width does not tell it
};

// Attention's preparation: normalises, rotates, quantises and stores the tokens, and writes the rotated q_pe to `out`,
// which is like q_pe and may be q_pe itself.
void prepare_mla(const Tensor& positions, const MlaInputs& inputs, const Tensor& out, const Context& context = {});

// The cache, its format, the norm and the rows' places are as in MlaInputs, for tokens of 512 values.
//
//   tokens_per_key   tokens         position_bias   state, with the most tokens that a request may go back
//   1                [rows, 512]    no compressor
//   2 or 128         [rows, 1024]   [r, 512]        [lines, n, 1024] with n >= r; n - r
//   4, with overlap  [rows, 2048]   [4, 1024]       [lines, n, 2048] with n as in Compressor; n - 7
//
// A token is values and then gates. Without overlap a key pools only its own r tokens. The bias is optional.
struct LatentInputs {
  Tensor cache{};
  Tensor tokens{};  // floats
  Tensor block_table{};
  Tensor q_indptr{};
  Tensor table_rows{};
  Tensor slots{};  // only without a compressor
  Tensor norm_weight{};
  double eps = 1e-6;
  Tensor table{};
  std::int64_t tokens_per_key = 1;
  std::optional<Compressor> compressor{};
  bool v41_rounding = false;  // rounds to bfloat16 before the norm, after it, and after RoPE
  std::optional<MlaCacheFormat> format{};
};

// Attention's compressed keys in DeepSeek-V4 and V4.1: pools and normalises them, turns their last 64 values by the
// interleaved RoPE of their first token, and stores them. `out` is optional, contiguous floats [rows, 512]. The row of
// a key's last token gets the key without RoPE there, and every other row gets zeros.
void prepare_latents(const Tensor& positions, const LatentInputs& inputs, const Tensor& out = {},
                     const Context& context = {});

struct HeadInputs {
  Tensor heads{};               // floats [rows, heads, 512]
  Tensor table{};               // as in Rotation
  bool inverse = false;         // turns them back, as attention's output needs
  std::optional<double> eps{};  // with it, each head first gets an RMSNorm without weights
  Tensor q_indptr{};            // as in QueryInputs
};

// Interleaved RoPE on the last 64 values of each head. `out` is like `heads`, and may be `heads` itself.
void rotate_heads(const Tensor& positions, const HeadInputs& inputs, const Tensor& out, const Context& context = {});

// The table, q_indptr and table_rows are as in KeyInputs.
struct WindowInputs {
  Tensor block_table{};
  std::int64_t window = 128;  // at most kMaxK
  std::int64_t page_size = 64;
  std::int64_t tokens_per_key = 1;  // as in QueryInputs
  Tensor q_indptr{};
  Tensor table_rows{};
};

// Both are int32 and contiguous.
struct WindowOutputs {
  Tensor slots{};   // [rows, window]: in the order of their positions, and then -1. A bad page id gives -1 too.
  Tensor counts{};  // optional, [rows]: the keys in each row's window
};

// Lists the last `window` of the (position + 1) / tokens_per_key keys that each row sees, for sparse_mla_attention.
void window_slots(const Tensor& positions, const WindowInputs& inputs, const WindowOutputs& out,
                  const Context& context = {});

// For queries that were quantised elsewhere: out = weights * weight_scale * q_scales. All are [rows, heads]; the inputs
// are floats, and `out` is float32 and contiguous.
void scale_weights(const Tensor& weights, double weight_scale, const Tensor& q_scales, const Tensor& out,
                   const Context& context = {});

}  // namespace kvsieve

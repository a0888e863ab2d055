// The checked arguments of prepare_queries, prepare_keys and prepare_step, and the back ends that take them.
#pragma once

#include <cstdint>

#include "base/divisor.h"
#include "base/index_array.h"
#include "formats/elements.h"
#include "formats/paged_cache.h"
#include "formats/unscaled_keys.h"
#include "kvsieve/limits.h"
#include "kvsieve/prepare.h"
#include "paging/paged_rows.h"
#include "prepare/lane_vector.h"

namespace kvsieve {

inline constexpr int kRopeValues = 64;                                   // a line of the table has as many floats
inline constexpr int kMaxPositions = kCompressionRatio * kMaxRowLength;  // lines of the table past these are unused

// What leads from a row to its pages, as in PagedParams. Slots are read as a table with a line for each row, whose
// entries are all one.
struct KeyPaging {
  int num_rows = 0;
  int num_requests = 0;  // without any there is nothing to store
  int max_length = 0;
  bool holds_slots = false;
  NearIndices q_indptr;
  NearBlockTable table;

  // The entry for a request's key, which is on its page number `page`. Without one it is outside every cache.
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawIndex entry(bool is_live, RawIndex line, int key, int page) const {
    return table.page(is_live & table.has(line) & (key < max_length), line.low, page);
  }
};

// What a compressor makes a key of. A token is values and then as many gates, if it has any. With overlap each has two
// halves, and a key also pools the first halves of the `ratio` tokens before its own.
struct PoolShape {
  int width;  // of a key
  int ratio;  // a power of two
  bool overlaps;
  bool has_gates = true;  // without them a key is the mean of its tokens

  [[nodiscard]] KVSIEVE_HOST_DEVICE constexpr int lead_tokens() const { return overlaps ? ratio : 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE constexpr int pooled_tokens() const { return lead_tokens() + ratio; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE constexpr int gates_offset() const { return overlaps ? 2 * width : width; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE constexpr int token_values() const { return (has_gates ? 2 : 1) * gates_offset(); }
};

inline constexpr PoolShape kIndexerPooling{kVectorDim, kCompressionRatio, true};

// As a template's argument it stands for CompressorParams::pooling, which has no overlap.
inline constexpr PoolShape kGivenPooling{0, 0, false};
inline constexpr int kMinGivenRatio = 4;
inline constexpr int kMaxGivenWidth = 2 * kVectorDim;

struct NormParams {
  const float* weight = nullptr;
  const float* bias = nullptr;  // null for RMSNorm
  float eps = 0;
  bool unit_offset = false;
};

struct RotationParams {
  NearIndices positions;
  const float* table = nullptr;  // lines of kRopeValues floats, on CUDA aligned to 16 bytes
  int num_positions = 0;         // at least 1
  bool is_planar = false;        // a line has its cosines and then its sines, and not pairs of them
  bool interleaved = false;
  bool last = false;
  bool hadamard = false;
};

// Floats [rows, heads].
struct HeadValues {
  const char* data = nullptr;
  DType dtype = DType::kFloat32;
  std::int64_t row_bytes = 0;
  std::int64_t head_bytes = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE const char* at(unsigned row, unsigned head) const {
    return data + row * row_bytes + head * head_bytes;
  }
  [[nodiscard]] KVSIEVE_HOST_DEVICE RawFloat load(const char* address) const { return {address, dtype, 0}; }
};

struct PrepareQueryParams {
  int num_queries = 0;  // rows times heads
  Divisor num_heads;
  HeadValues q;        // each is the start of a query, and on CUDA aligned to 16 bytes
  HeadValues weights;  // without any, `q` again
  NormParams norm;     // optional, and never with a bias
  float weight_scale = 0;
  ScaleRounding rounding = ScaleRounding::kNone;
  int ratio_shift = 0;  // log2 of the tokens for each key

  std::uint8_t* out_q = nullptr;
  std::uint32_t* out_scales = nullptr;  // for FP4 alone
  float* out_weights = nullptr;
  std::int32_t* out_seq_lens = nullptr;
};

struct CompressorParams {
  const float* position_bias = nullptr;  // optional, but not for kIndexerPooling
  char* state = nullptr;
  int state_line_bytes = 0;
  int num_state_lines = 0;
  int state_tokens = 0;       // at least as many as a key pools, and with overlap a power of two
  Divisor short_ring_tokens;  // with overlap `ratio` fewer, and otherwise one fewer
  int note_offset_bytes = 0;  // in a line
  NearIndices state_rows;     // optional
  NearIndices prefix_lens;    // optional
  PoolShape pooling{};
  // Above 0, each token of kGivenPooling is standardised before it is pooled, as a norm with this epsilon does it.
  float token_eps = 0;
  bool centres_tokens = false;  // that norm is a LayerNorm

  // Constants, unless it is kGivenPooling.
  template <PoolShape kPooling>
  [[nodiscard]] KVSIEVE_HOST_DEVICE PoolShape pooling_as() const {
    if constexpr (kPooling.ratio == 0) return {pooling.width, pooling.ratio, false, pooling.has_gates};
    return {kPooling.width, kPooling.ratio, kPooling.overlaps, kPooling.has_gates};
  }
};

// The parts of a call's parameters that its compressor reads.
struct CompressorInputs {
  const RotationParams& rotation;
  const KeyPaging& batch;
  const CompressorParams& compressor;
  const char* tokens;
  int row_bytes;

  [[nodiscard]] KVSIEVE_HOST_DEVICE const char* row(int index) const {
    return tokens + std::int64_t{index} * row_bytes;
  }
};

struct PrepareKeyParams {
  PagedCache cache;
  KeyPaging batch;
  const char* keys = nullptr;
  int row_bytes = 0;
  NormParams norm;
  ScaleRounding rounding = ScaleRounding::kNone;
  CompressorParams compressor;

  [[nodiscard]] KVSIEVE_HOST_DEVICE const char* row(int index) const { return keys + std::int64_t{index} * row_bytes; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE bool compresses() const { return compressor.state_tokens > 0; }
};

// Which PrepareOptions a GPU's kernel reads. In it the others are constants, at their defaults.
enum class OptionSet : std::uint8_t {
  kNone,  // the only one that runs kIndexerPooling
  kV41,
  kAll,
};

// What DeepSeek-V3.2 and V4 do not ask for.
struct PrepareOptions {
  // These two are DeepSeek-V4.1's.
  bool rounds = false;         // v41_rounding
  std::uint8_t key_shift = 0;  // log2 of the tokens for each key, except in kIndexerPooling

  bool pools = false;  // by kGivenPooling
  bool lacks_rope = false;
  bool lacks_weights = false;
  bool normalises_queries = false;
  bool has_unit_offset = false;  // in either norm
  UnscaledKeys unscaled{};

  // A wide vector is two LaneVectors. The second takes part in the RMSNorm, and in nothing else.
  [[nodiscard]] KVSIEVE_HOST_DEVICE bool is_wide() const { return unscaled.dim > kVectorDim; }

  [[nodiscard]] OptionSet smallest_set() const {
    if (pools || lacks_rope || lacks_weights || normalises_queries || has_unit_offset || unscaled.given())
      return OptionSet::kAll;
    return rounds || key_shift > 0 ? OptionSet::kV41 : OptionSet::kNone;
  }

  template <OptionSet kSet>
  [[nodiscard]] KVSIEVE_HOST_DEVICE PrepareOptions only() const {
    if constexpr (kSet == OptionSet::kAll) return *this;
    return kSet == OptionSet::kV41 ? PrepareOptions{rounds, key_shift} : PrepareOptions{};
  }
};

struct PrepareParams {
  DType dtype = DType::kFloat32;  // of the queries and the keys
  PrepareOptions options;
  RotationParams rotation;
  PrepareQueryParams queries;
  PrepareKeyParams keys;                   // without keys, its batch still has the rows and the q_indptr of the queries
  std::uint64_t* fault_address = nullptr;  // on a GPU

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool has_keys() const {
    return keys.keys != nullptr && keys.batch.num_requests > 0;
  }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int tokens_per_key(PrepareOptions known) const {
    return keys.compresses() && !known.pools ? kCompressionRatio : 1 << known.key_shift;
  }
  [[nodiscard]] KVSIEVE_HOST_DEVICE CompressorInputs compressor_inputs() const {
    return {rotation, keys.batch, keys.compressor, keys.keys, keys.row_bytes};
  }
};

struct ScaleWeightsParams {
  int count = 0;  // rows times heads
  Divisor num_heads;
  HeadValues weights;
  HeadValues q_scales;
  float weight_scale = 0;
  float* out = nullptr;
};

// There is something to do, and on CUDA the device is current.
namespace cpu {
void prepare(const char* call, const PrepareParams& params, const Context& context);
void scale_weights(const ScaleWeightsParams& params, const Context& context);
}  // namespace cpu

namespace gpu {
void prepare(PrepareParams params, const Context& context);
void scale_weights(const ScaleWeightsParams& params, const Context& context);
}  // namespace gpu

}  // namespace kvsieve

// DeepSeek-V4's compressor, as tasks that may run in any order or all at once.
//
// The state is a ring of each request's latest tokens, by position. Only the first two keys that a request's rows touch
// pool tokens from it, so each request has two *edge* tasks, one for each. Every other key lies within the batch, and
// at most one of those ends in any four rows, so each four rows have an *inner* task.
//
// No task overwrites what another has to read. A token's first half goes into one key alone, and its place in the ring
// goes to keys of that parity alone, so an edge task saves the first halves for keys of its own parity. Only the first
// edge task reads second halves, so it saves them all. They are needed for four tokens less, and their ring is that
// much shorter. The room that is left holds the line's StateNote.
#pragma once

#include <cmath>
#include <limits>

#include "prepare/keys.h"
#include "prepare/params.h"

namespace kvsieve {

enum class TaskKind : std::uint8_t {
  kSingle,  // an edge task without q_indptr, whose request is one row
  kEdge,
  kInner,
};

inline constexpr int kEdgeTasks = 2;  // of a request

KVSIEVE_HOST_DEVICE int num_edge_tasks(const KeyPaging& batch) { return kEdgeTasks * batch.num_requests; }

inline int num_compressor_tasks(const KeyPaging& batch) {
  const bool has_inner = batch.q_indptr.is_given() && batch.num_requests > 0;
  return num_edge_tasks(batch) + (has_inner ? ceil_div(batch.num_rows, kCompressionRatio) : 0);
}

// Calls run.operator()<kind>(index), where `index` counts the tasks of that kind.
template <class Run>
KVSIEVE_HOST_DEVICE void with_task(const KeyPaging& batch, int task, const Run& run) {
  if (!batch.q_indptr.is_given()) return run.template operator()<TaskKind::kSingle>(task);
  if (task < num_edge_tasks(batch)) return run.template operator()<TaskKind::kEdge>(task);
  run.template operator()<TaskKind::kInner>(task - num_edge_tasks(batch));
}

// e^value for a value of at most 0. Devices differ in its last bits.
KVSIEVE_HOST_DEVICE float softmax_term(float value) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value * 1.4426950408889634F));
  return result;
#else
  return std::exp(value);
#endif
}

// For a divisor from 1 to 8. Devices differ here too.
KVSIEVE_HOST_DEVICE float softmax_quotient(float sum, float total) {
#ifdef __CUDA_ARCH__
  return __fdividef(sum, total);
#else
  return sum / total;
#endif
}

// One channel of position_bias, for each of the tokens that a key pools.
struct ChannelBias {
  float at[kPooledTokens];

  KVSIEVE_HOST_DEVICE ChannelBias(const CompressorParams& params, int channel) {
    const float* const first = params.position_bias + channel;
    KVSIEVE_UNROLL
    for (int i = 0; i < kPooledTokens; ++i) at[i] = first[i % kCompressionRatio * kGatesOffset + half_offset(i)];
  }

  KVSIEVE_HOST_DEVICE static constexpr int half_offset(int token) { return token < kCompressionRatio ? 0 : kVectorDim; }
};

template <DType kType, TaskKind kKind>
class CompressorTask {
 public:
  // Touches no memory.
  KVSIEVE_HOST_DEVICE CompressorTask(const PrepareParams& params, unsigned index)
      : params_(params),
        request_(index / kEdgeTasks),
        row_(kKind == TaskKind::kInner ? index * kCompressionRatio : request_),
        key_(kKind == TaskKind::kInner ? 0 : index % kEdgeTasks),
        position_at_(params.rotation.positions[kKind == TaskKind::kEdge ? 0 : row_]) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE const char* address() const { return position_at_.address; }

  // Finds the task's tokens and its key. find_request(row) gives the only request that may own a row.
  template <class FindRequest>
  KVSIEVE_HOST_DEVICE void locate(const FindRequest& find_request) {
    const KeyPaging& batch = params_.keys.batch;
    RawIndex position;  // of row_, which tells those of the others
    if constexpr (kKind != TaskKind::kEdge) position = position_at_.load();
    if constexpr (kKind == TaskKind::kInner) request_ = find_request(row_);
    const RawIndex state_line = compressor().state_rows[request_].load_or(request_);
    table_line_ = batch.table.raw_line(request_);
    const RawIndex prefix = compressor().prefix_lens[request_].load_or(0);
    const RowRange rows =
        kKind == TaskKind::kSingle ? RowRange{row_, row_ + 1} : RawRows(batch, request_).clamped(batch);
    if constexpr (kKind == TaskKind::kEdge) {
      row_ = rows.begin;
      position = params_.rotation.positions[row_].load_or(0, row_ < rows.end);
    }

    const int num_positions = params_.rotation.num_positions;
    const bool is_live = (row_ >= rows.begin) & (row_ < rows.end) & position.below(num_positions) &
                         (position.low >= row_ - rows.begin) & state_line.below(compressor().num_state_lines);
    const unsigned known = is_live ? position.low : 0;
    start_ = is_live ? static_cast<int>(known) - (row_ - rows.begin) : 0;
    end_ = is_live ? lesser(start_ + (rows.end - rows.begin), num_positions) : 0;
    key_ += static_cast<int>(known / kCompressionRatio);
    const int key_end = (key_ + 1) * kCompressionRatio;
    stores_ = (key_end <= end_) & (key_end > prefix.clamped(kMaxPositions));
    if constexpr (kKind == TaskKind::kInner) stores_ &= (key_ - 1) * kCompressionRatio > start_;
    tokens_ = params_.keys.row(rows.begin);
    ring_ = compressor().state + std::int64_t{is_live ? state_line.low : 0} * compressor().state_line_bytes;
  }

  // Whether the batch completes this task's key.
  [[nodiscard]] KVSIEVE_HOST_DEVICE bool stores() const { return stores_; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE int rope_position() const { return stores_ ? key_ * kCompressionRatio : 0; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE CachePlace place() const { return {params_.keys, stores_, table_line_, key_}; }

  // A channel of the key, if stores().
  [[nodiscard]] KVSIEVE_HOST_DEVICE float pool(unsigned channel, const ChannelBias& bias) const {
    // Four tokens from a multiple of four are adjacent in the ring.
    const int first = (key_ - 1) * kCompressionRatio;
    const Value* const windows[] = {first_half(first, channel), second_half(first + kCompressionRatio, channel)};
    Value raw_values[kPooledTokens];
    Value raw_gates[kPooledTokens];
    KVSIEVE_UNROLL
    for (int i = 0; i < kPooledTokens; ++i) {
      const bool is_new =
          kKind == TaskKind::kInner || i == kPooledTokens - 1 || (kKind == TaskKind::kEdge && first + i >= start_);
      const Value* const token = is_new ? in_batch(kKind == TaskKind::kSingle ? start_ : first + i, channel)
                                        : windows[i / kCompressionRatio] + i % kCompressionRatio * kTokenStep;
      raw_values[i] = token[ChannelBias::half_offset(i)];
      raw_gates[i] = token[ChannelBias::half_offset(i) + kGatesOffset];
    }

    // Key 0 has no tokens before it, and the ring may hold anything in their place.
    constexpr float kNever = -std::numeric_limits<float>::infinity();
    const auto exists = [&](int i) { return kKind == TaskKind::kInner || i >= kCompressionRatio || key_ > 0; };
    float gates[kPooledTokens];
    float largest = kNever;
    KVSIEVE_UNROLL
    for (int i = 0; i < kPooledTokens; ++i) {
      gates[i] = exists(i) ? widen<kType>(raw_gates[i]) + bias.at[i] : kNever;
      largest = std::fmax(largest, gates[i]);
    }
    float total = 0;
    float sum = 0;
    KVSIEVE_UNROLL
    for (int i = 0; i < kPooledTokens; ++i) {
      const float term = softmax_term(gates[i] - largest);
      total += term;
      sum = std::fma(term, exists(i) ? widen<kType>(raw_values[i]) : 0.0F, sum);
    }
    return softmax_quotient(sum, total);
  }

  // Copies a channel of the request's last tokens into the ring, in an edge task. It must follow pool() of that
  // channel.
  KVSIEVE_HOST_DEVICE void save(unsigned channel) const {
    constexpr int kInFlight = kKind == TaskKind::kSingle ? 1 : 4;
    const bool saves_second_halves = key_ == start_ / kCompressionRatio;
    KVSIEVE_ROLLED
    for (int first = greater(start_, end_ - compressor().state_tokens); first < end_; first += kInFlight) {
      // Past the end it copies the last token again, which takes no branch.
      const auto position = [&](int i) { return lesser(first + i, end_ - 1); };
      Value quarters[kInFlight][4];  // the halves of the values, then those of the gates
      KVSIEVE_UNROLL
      for (int i = 0; i < 4 * kInFlight; ++i)
        quarters[i / 4][i % 4] = in_batch(position(i / 4), channel)[i % 4 * kQuarterStep];
      KVSIEVE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const auto store = [&](Value* token, int half) {
          token[half * kQuarterStep] = quarters[i][half];
          token[(half + 2) * kQuarterStep] = quarters[i][half + 2];
        };
        if (((position(i) / kCompressionRatio ^ key_) & 1) != 0) store(first_half(position(i), channel), 0);
        if (saves_second_halves) store(second_half(position(i), channel), 1);
      }
    }
  }

 private:
  using Value = Element<kType>;
  static constexpr std::ptrdiff_t kTokenStep = kTokenValues;
  static constexpr std::ptrdiff_t kQuarterStep = kVectorDim;

  [[nodiscard]] KVSIEVE_HOST_DEVICE const CompressorParams& compressor() const { return params_.keys.compressor; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const Value* in_batch(int position, unsigned column) const {
    const char* const first = tokens_ + column * sizeof(Value);
    return reinterpret_cast<const Value*>(first + std::int64_t{position - start_} * params_.keys.row_bytes);
  }

  // The token of the ring that holds each half of a position, from `column` on.
  [[nodiscard]] KVSIEVE_HOST_DEVICE Value* first_half(int position, unsigned column) const {
    return in_ring(position & (compressor().state_tokens - 1), column);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE Value* second_half(int position, unsigned column) const {
    return in_ring(compressor().second_half_tokens.remainder(position), column);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE Value* in_ring(unsigned token, unsigned column) const {
    const unsigned element = token * kTokenValues + column;
    return reinterpret_cast<Value*>(ring_) + element;
  }

  const PrepareParams& params_;
  int request_;
  int row_;
  int key_;  // until locate(), counted from the key of row_
  NearIndices::Place position_at_;
  int start_ = 0;  // the request's rows have the positions start_ .. end_ - 1
  int end_ = 0;
  bool stores_ = false;
  RawIndex table_line_;
  const char* tokens_ = nullptr;
  char* ring_ = nullptr;
};

}  // namespace kvsieve

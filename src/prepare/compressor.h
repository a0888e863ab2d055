// The compressor, for any PoolShape, as tasks that may run in any order or all at once.
//
// The state is a ring of each request's latest tokens, by position. Only the first key that a request's rows touch
// pools tokens from it, and with overlap the second too, so each request has an *edge* task for each of those. Every
// other key lies within the batch, and at most one of those ends in any `ratio` rows, which have an *inner* task.
//
// No task overwrites what another has to read. Without overlap the one edge task saves all tokens. With overlap, a
// token's first half goes into one key alone, and its place in the ring goes to keys of that parity alone, so an edge
// task saves the first halves for keys of its own parity. Only the first edge task reads second halves, so it saves
// them all.
//
// Second halves, and the whole tokens of a compressor without overlap, are in the *short ring*. It leaves room in the
// line for its StateNote.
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

template <PoolShape kPooling>
inline constexpr int kEdgeTasks = kPooling.overlaps ? 2 : 1;  // of a request

template <PoolShape kPooling>
int num_compressor_tasks(const CompressorInputs& inputs) {
  const KeyPaging& batch = inputs.batch;
  const int ratio = inputs.compressor.pooling_as<kPooling>().ratio;
  const bool has_inner = batch.q_indptr.is_given() && batch.num_requests > 0;
  return kEdgeTasks<kPooling> * batch.num_requests + (has_inner ? ceil_div(batch.num_rows, ratio) : 0);
}

// Calls run.operator()<kind>(index), where `index` counts the tasks of that kind.
template <PoolShape kPooling, class Run>
KVSIEVE_HOST_DEVICE void with_task(const KeyPaging& batch, int task, const Run& run) {
  if (!batch.q_indptr.is_given()) return run.template operator()<TaskKind::kSingle>(task);
  const int edge_tasks = kEdgeTasks<kPooling> * batch.num_requests;
  if (task < edge_tasks) return run.template operator()<TaskKind::kEdge>(task);
  run.template operator()<TaskKind::kInner>(task - edge_tasks);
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

// For a divisor from 1 to 128. Devices differ here too.
KVSIEVE_HOST_DEVICE float softmax_quotient(float sum, float total) {
#ifdef __CUDA_ARCH__
  return __fdividef(sum, total);
#else
  return sum / total;
#endif
}

// The key that a task pools.
struct PooledKey {
  bool exists = false;  // the batch completes it, and it is not cached
  int index = 0;        // among its request's keys
  int rope_position = 0;
  int last_row = 0;
  RawIndex table_line;
};

template <DType kType, PoolShape kPooling, TaskKind kKind>
class CompressorTask {
  static constexpr int kLead = kPooling.lead_tokens();

 public:
  static constexpr bool kIsGiven = kPooling.ratio == 0;
  // The tokens that are loaded together.
  static constexpr int kStep = kIsGiven ? kMinGivenRatio : lesser(kPooling.pooled_tokens(), 16);

  struct StepMoments {
    Moments at[kStep];
  };

  // One channel of position_bias, for each token of a step.
  struct Bias {
    float at[kStep];
  };

  // Touches no memory.
  KVSIEVE_HOST_DEVICE CompressorTask(const CompressorInputs& inputs, unsigned index)
      : inputs_(inputs),
        request_(index / kEdgeTasks<kPooling>),
        row_(kKind == TaskKind::kInner ? index * pooling().ratio : request_),
        key_(kKind == TaskKind::kInner ? 0 : index % kEdgeTasks<kPooling>),
        position_at_(inputs.rotation.positions[kKind == TaskKind::kEdge ? 0 : row_]) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE PoolShape pooling() const { return compressor().template pooling_as<kPooling>(); }
  [[nodiscard]] KVSIEVE_HOST_DEVICE const char* address() const { return position_at_.address; }

  // For the step that starts at this one of the pooled tokens. It needs no locate().
  [[nodiscard]] KVSIEVE_HOST_DEVICE Bias load_bias(unsigned channel, int step = 0) const {
    Bias bias{};
    if (kBiasIsOptional && compressor().position_bias == nullptr) return bias;
    const float* const first = compressor().position_bias + (step * pooling().gates_offset() + channel);
    KVSIEVE_UNROLL
    for (int i = 0; i < kStep; ++i) bias.at[i] = first[in_half(i) * pooling().gates_offset() + half_offset(i)];
    return bias;
  }

  // Finds the task's tokens and its key. find_request(row) gives the only request that may own a row.
  template <class FindRequest>
  KVSIEVE_HOST_DEVICE void locate(const FindRequest& find_request) {
    const KeyPaging& batch = inputs_.batch;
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
      position = inputs_.rotation.positions[row_].load_or(0, row_ < rows.end);
    }

    const int num_positions = inputs_.rotation.num_positions;
    const bool is_live = (row_ >= rows.begin) & (row_ < rows.end) & position.below(num_positions) &
                         (position.low >= row_ - rows.begin) & state_line.below(compressor().num_state_lines);
    const unsigned known = is_live ? position.low : 0;
    start_ = is_live ? static_cast<int>(known) - (row_ - rows.begin) : 0;
    end_ = is_live ? lesser(start_ + (rows.end - rows.begin), num_positions) : 0;
    key_ += static_cast<int>(known / pooling().ratio);
    const int key_end = (key_ + 1) * pooling().ratio;
    stores_ = (key_end <= end_) & (key_end > prefix.clamped(kMaxPositions));
    if constexpr (kKind == TaskKind::kInner) stores_ &= key_ * pooling().ratio - kLead > start_;
    last_row_ = rows.begin + (key_end - 1 - start_);
    tokens_ = inputs_.row(rows.begin);
    ring_ = compressor().state + std::int64_t{is_live ? state_line.low : 0} * compressor().state_line_bytes;
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE PooledKey key() const {
    return {stores_, key_, stores_ ? key_ * pooling().ratio : 0, last_row_, table_line_};
  }

  // What standardises a step's tokens, of a key that exists. All the lanes call it, before any calls save().
  template <class Lanes>
  [[nodiscard]] KVSIEVE_HOST_DEVICE StepMoments measure(const Lanes& lanes, int step) const {
    StepMoments moments{};
    if constexpr (kIsGiven) {
      if (compressor().token_eps == 0) return moments;
      RawVector<kType, Lanes> raw[kStep];
      KVSIEVE_UNROLL
      for (int i = 0; i < kStep; ++i)
        raw[i] = RawVector<kType, Lanes>(pooled_token(step, i, kRunOf<Lanes> * lanes.index));
      KVSIEVE_UNROLL
      for (int i = 0; i < kStep; ++i) {
        moments.at[i] = moments_of(lanes, raw[i].widened(), compressor().centres_tokens, compressor().token_eps);
      }
    }
    return moments;
  }

  // A channel of a key that exists. `bias` is that of the first step, and moments_at(step) gives what measure() does.
  template <class MomentsAt>
  [[nodiscard]] KVSIEVE_HOST_DEVICE float pool(unsigned channel, const Bias& bias, const MomentsAt& moments_at) const {
    const int count = pooling().pooled_tokens();
    // A step whose gates are all -inf must leave the sums at 0, for the later ones.
    Softmax softmax{kStep < count ? kLowest : kNever};
    add_step(softmax, channel, 0, bias, moments_at);
    KVSIEVE_ROLLED
    for (int step = kStep; step < count; step += kStep)
      add_step(softmax, channel, step, load_bias(channel, step), moments_at);
    return softmax_quotient(softmax.sum, softmax.total);
  }

  // Copies a channel of the request's last tokens into the ring, in an edge task. It must follow pool() of that
  // channel.
  KVSIEVE_HOST_DEVICE void save(unsigned channel) const {
    constexpr int kHalves = kPooling.overlaps ? 2 : 1;
    constexpr int kParts = 2 * kHalves;
    constexpr int kInFlight = kKind == TaskKind::kSingle ? 1 : 16 / kParts;
    const bool saves_short_ring = key_ == start_ / pooling().ratio;
    const std::ptrdiff_t part_step = kHalves > 1 ? kHalfStep : to_gates();
    KVSIEVE_ROLLED
    for (int first = greater(start_, end_ - compressor().state_tokens); first < end_; first += kInFlight) {
      // Past the end it copies the last token again, which takes no branch.
      const auto position = [&](int i) { return lesser(first + i, end_ - 1); };
      Value parts[kInFlight][kParts];  // the halves of the values, then those of the gates
      KVSIEVE_UNROLL
      for (int i = 0; i < kParts * kInFlight; ++i)
        parts[i / kParts][i % kParts] = in_batch(position(i / kParts), channel)[i % kParts * part_step];
      KVSIEVE_UNROLL
      for (int i = 0; i < kInFlight; ++i) {
        const auto store = [&](Value* token, int half) {
          token[half * part_step] = parts[i][half];
          token[(half + kHalves) * part_step] = parts[i][half + kHalves];
        };
        if (kHalves > 1 && ((position(i) / pooling().ratio ^ key_) & 1) != 0)
          store(in_long_ring(position(i), channel), 0);
        if (saves_short_ring) store(in_short_ring(position(i), channel), kHalves - 1);
      }
    }
  }

 private:
  using Value = Element<kType>;
  static constexpr bool kBiasIsOptional = kPooling.width != kVectorDim;
  static constexpr std::ptrdiff_t kTokenStep = kPooling.token_values();  // these two serve only overlap
  static constexpr std::ptrdiff_t kHalfStep = kPooling.width;
  static constexpr float kNever = -std::numeric_limits<float>::infinity();
  static constexpr float kLowest = std::numeric_limits<float>::lowest();
  static_assert(kPooling.pooled_tokens() % kStep == 0 && (kLead == 0 || kStep == 2 * kLead));

  // Of the tokens so far.
  struct Softmax {
    float largest;
    float total = 0;
    float sum = 0;
  };

  KVSIEVE_HOST_DEVICE static constexpr int half_offset(int token) {
    return kLead > 0 && token >= kLead ? kHalfStep : 0;
  }

  // Of a step's token: its place among those of its half.
  KVSIEVE_HOST_DEVICE static constexpr int in_half(int token) { return token >= kLead ? token - kLead : token; }

  // A token without gates has its values in their place, so that no load or store needs a branch.
  [[nodiscard]] KVSIEVE_HOST_DEVICE int to_gates() const { return pooling().has_gates ? pooling().gates_offset() : 0; }

  // Token i of a step, in the batch or in the state.
  [[nodiscard]] KVSIEVE_HOST_DEVICE const Value* pooled_token(int step, int i, unsigned column) const {
    const int first = key_ * pooling().ratio - kLead + step;
    // With overlap both rings hold a multiple of `ratio` tokens, so the tokens of each half are adjacent.
    const Value* const half = i < kLead ? in_long_ring(first, column) : in_short_ring(first + kLead, column);
    const bool is_new = kKind == TaskKind::kInner || step + i == pooling().pooled_tokens() - 1 ||
                        (kKind == TaskKind::kEdge && first + i >= start_);
    return is_new      ? in_batch(kKind == TaskKind::kSingle ? start_ : first + i, column)
           : kLead > 0 ? half + in_half(i) * kTokenStep
                       : in_short_ring(first + i, column);
  }

  template <class MomentsAt>
  KVSIEVE_HOST_DEVICE void add_step(Softmax& softmax, unsigned channel, int step, const Bias& bias,
                                    const MomentsAt& moments_at) const {
    Value raw_values[kStep];
    Value raw_gates[kStep];
    KVSIEVE_UNROLL
    for (int i = 0; i < kStep; ++i) {
      const Value* const token = pooled_token(step, i, channel);
      raw_values[i] = token[half_offset(i)];
      raw_gates[i] = token[half_offset(i) + to_gates()];
    }
    const StepMoments moments = moments_at(step);

    // Key 0 has no tokens before it, and the ring may hold anything in their place.
    const auto exists = [&](int i) { return kKind == TaskKind::kInner || i >= kLead || key_ > 0; };
    const float earlier = softmax.largest;
    float gates[kStep];
    const bool has_gates = pooling().has_gates;
    KVSIEVE_UNROLL
    for (int i = 0; i < kStep; ++i) {
      gates[i] = !has_gates ? 0.0F : exists(i) ? widen<kType>(raw_gates[i]) + bias.at[i] : kNever;
      softmax.largest = std::fmax(softmax.largest, gates[i]);
    }
    if (step > 0) {
      const float factor = softmax_term(earlier - softmax.largest);
      softmax.total = product(softmax.total, factor);
      softmax.sum = product(softmax.sum, factor);
    }
    KVSIEVE_UNROLL
    for (int i = 0; i < kStep; ++i) {
      const float term = softmax_term(gates[i] - softmax.largest);
      softmax.total += term;
      const float value = exists(i) ? widen<kType>(raw_values[i]) : 0.0F;
      softmax.sum = std::fma(term, kIsGiven ? moments.at[i].standardised(value) : value, softmax.sum);
    }
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const CompressorParams& compressor() const { return inputs_.compressor; }

  [[nodiscard]] KVSIEVE_HOST_DEVICE const Value* in_batch(int position, unsigned column) const {
    const char* const first = tokens_ + column * sizeof(Value);
    return reinterpret_cast<const Value*>(first + std::int64_t{position - start_} * inputs_.row_bytes);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE Value* in_long_ring(int position, unsigned column) const {
    return in_line(position & (compressor().state_tokens - 1), column);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE Value* in_short_ring(int position, unsigned column) const {
    return in_line(compressor().short_ring_tokens.remainder(position), column);
  }

  [[nodiscard]] KVSIEVE_HOST_DEVICE Value* in_line(unsigned token, unsigned column) const {
    const unsigned element = token * pooling().token_values() + column;
    return reinterpret_cast<Value*>(ring_) + element;
  }

  const CompressorInputs inputs_;
  int request_;
  int row_;
  int key_;  // until locate(), counted from the key of row_
  NearIndices::Place position_at_;
  int start_ = 0;  // the request's rows have the positions start_ .. end_ - 1
  int end_ = 0;
  int last_row_ = 0;
  bool stores_ = false;
  RawIndex table_line_;
  const char* tokens_ = nullptr;
  char* ring_ = nullptr;
};

}  // namespace kvsieve

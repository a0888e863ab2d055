// A sample suggests a cutoff that somewhat more than k scores beat, and only those reach the selector. If fewer than k
// do, the stretch is read again without a cutoff, so the guess affects the time alone.
#include "topk/cpu/row_selection.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <limits>
#include <span>

namespace kvsieve::cpu {
namespace {

constexpr float kNoCutoff = -std::numeric_limits<float>::infinity();
constexpr int kCacheLineBytes = 64;
constexpr int kChunkScores = 256;
constexpr int kPrefetchScores = 4 * kChunkScores;
constexpr int kSampleRun = 16;  // neighbours, which share a cache line
constexpr int kMaxSampleRuns = 256;
constexpr int kMinRunSpacing = 16 * kSampleRun;
constexpr int kMinSampledLength = 4096;
constexpr double kSampleMargin = 3;  // in standard deviations

// Adjacent scores of any dtype.
struct Scores {
  const void* data;
  DType dtype;
  std::int64_t offset = 0;

  // `count` of them as float32: in place, or else widened into `buffer`.
  const float* read(const Scan& scan, int begin, int count, float* buffer) const {
    if (dtype == DType::kFloat32) return static_cast<const float*>(data) + offset + begin;
    const auto widen = dtype == DType::kFloat16 ? scan.widen_float16 : scan.widen_bfloat16;
    widen(static_cast<const std::uint16_t*>(data) + offset + begin, count, buffer);
    return buffer;
  }

  // Asks for the cache lines from `begin` on that hold `count` scores.
  void prefetch(int begin, int count) const {
    const std::int64_t score_bytes = dtype == DType::kFloat32 ? 4 : 2;
    const char* first = static_cast<const char*>(data) + (offset + begin) * score_bytes;
    for (int byte = 0; byte < count * score_bytes; byte += kCacheLineBytes) __builtin_prefetch(first + byte);
  }
};

// Writes the indices of the scores that beat the threshold, and returns how many do.
int find_above(const Scan& scan, const float* scores, int count, float threshold, std::int32_t* indices) {
  std::array<std::uint64_t, kChunkScores / kScoresPerMask> masks;
  const int num_masks = count / kScoresPerMask;
  scan.mark_above(scores, num_masks, threshold, masks.data());
  int size = 0;
  for (int m = 0; m < num_masks; ++m) {
    // The first two are written whether or not they exist: most masks then need no branch that is hard to predict.
    std::uint64_t mask = masks[m];
    for (int i = 0; i < 2; ++i, mask &= mask - 1) {
      indices[size] = m * kScoresPerMask + std::countr_zero(mask | std::uint64_t{1} << 63);
      size += static_cast<int>(mask != 0);
    }
    for (; mask != 0; mask &= mask - 1) indices[size++] = m * kScoresPerMask + std::countr_zero(mask);
  }
  for (int i = num_masks * kScoresPerMask; i < count; ++i) {
    indices[size] = i;
    size += static_cast<int>(scores[i] > threshold);
  }
  return size;
}

Picks select_above(const Scan& scan, const Scores& scores, const ResultMap& map, int begin, int end, int k,
                   float cutoff) {
  Selector selector(k, cutoff);
  std::array<float, kChunkScores> widened;
  std::array<float, kChunkScores> candidates;
  std::array<std::int32_t, kChunkScores> positions;
  for (int first = begin; first < end; first += kChunkScores) {
    const int count = std::min(kChunkScores, end - first);
    if (first + kPrefetchScores + kChunkScores <= end) scores.prefetch(first + kPrefetchScores, kChunkScores);
    const float* chunk = scores.read(scan, first, count, widened.data());
    const int num_above = find_above(scan, chunk, count, selector.threshold(), positions.data());
    std::size_t size = 0;
    for (const int index : std::span(positions).first(num_above)) {
      candidates[size] = chunk[index];
      positions[size] = first + index;
      size += static_cast<std::size_t>(map.sees(first + index));
    }
    selector.offer(std::span(candidates).first(size), positions);
  }
  return selector.finish();
}

float guess_cutoff(const Scan& scan, const Scores& scores, int begin, int end, int k) {
  const int length = end - begin;
  if (length < std::max(kMinSampledLength, 2 * k)) return kNoCutoff;
  const int num_runs = std::min(length / kMinRunSpacing, kMaxSampleRuns);
  const int spacing = length / num_runs;
  std::array<float, kMaxSampleRuns * kSampleRun> sample;
  float* run = sample.data();
  for (int i = 0; i < num_runs; ++i, run += kSampleRun) {
    // An uneven step keeps the runs from falling on one phase of periodic scores, or into one set of the cache.
    const int first = begin + i * spacing + i * 7 % (kMinRunSpacing / kSampleRun) * kSampleRun;
    const float* values = scores.read(scan, first, kSampleRun, run);
    if (values != run) std::copy_n(values, kSampleRun, run);
  }

  const int sample_size = num_runs * kSampleRun;
  const double expected = static_cast<double>(k) * sample_size / length;
  const int rank = static_cast<int>(expected + kSampleMargin * std::sqrt(expected)) + 3;
  const Picks best = select_above(scan, {sample.data(), DType::kFloat32}, {}, 0, sample_size, rank, kNoCutoff);
  if (std::ssize(best.scores) < rank) return kNoCutoff;
  return std::nextafter(std::ranges::min(best.scores), kNoCutoff);
}

}  // namespace

Picks select_in_row(const Scan& scan, const SelectionParams& params, int row, int begin, int end) {
  const Scores scores{params.scores, params.dtype, params.score_row(row).offset};
  const ResultMap map = params.result_map(row);
  const float cutoff = guess_cutoff(scan, scores, begin, end, params.k);
  Picks picks = select_above(scan, scores, map, begin, end, params.k, cutoff);
  if (std::ssize(picks.positions) == params.k || cutoff == kNoCutoff) return picks;
  return select_above(scan, scores, map, begin, end, params.k, kNoCutoff);
}

}  // namespace kvsieve::cpu

#include "select/cpu_selector.h"

#include <algorithm>
#include <array>
#include <bit>
#include <utility>

namespace kvsieve::cpu {
namespace {

constexpr std::size_t kMinSpareCandidates = 1024;
constexpr int kDigitBits = 10;
constexpr std::uint32_t kSignBit = 0x80000000U;

// Integers that compare as the scores do, with -0.0 and 0.0 alike. Not for NaN.
std::uint32_t rank_of(float score) {
  const auto bits = std::bit_cast<std::uint32_t>(score);
  return (bits & kSignBit) != 0 ? 0U - bits : bits | kSignBit;
}

float score_of(std::uint32_t rank) { return std::bit_cast<float>(rank < kSignBit ? 0U - rank : rank & ~kSignBit); }

// The best k are all ranks above `rank`, and `num_ties` of those that equal it.
struct Cut {
  std::uint32_t rank;
  std::size_t num_ties;
};

// A radix select whose digit spans the range that is left, so that crowded scores spread out at once. Overwrites
// `ranks`, which holds at least k.
Cut find_cut(std::span<std::uint32_t> ranks, std::size_t k) {
  while (true) {
    std::uint32_t low = ranks[0];
    std::uint32_t high = ranks[0];
    for (const std::uint32_t rank : ranks) {
      low = std::min(low, rank);
      high = std::max(high, rank);
    }
    if (low == high) return {low, k};

    const int shift = std::max(static_cast<int>(std::bit_width(high - low)) - kDigitBits, 0);
    std::array<std::uint32_t, 1U << kDigitBits> histogram{};
    for (const std::uint32_t rank : ranks) ++histogram[(rank - low) >> shift];

    std::uint32_t bin = (high - low) >> shift;
    while (histogram[bin] < k) k -= histogram[bin--];

    std::size_t kept = 0;
    for (const std::uint32_t rank : ranks) {
      ranks[kept] = rank;
      kept += static_cast<std::size_t>((rank - low) >> shift == bin);
    }
    ranks = ranks.first(kept);
  }
}

}  // namespace

Selector::Selector(int k, float cutoff)
    : k_(static_cast<std::size_t>(k)), capacity_(k_ + std::max(k_, kMinSpareCandidates)), threshold_(cutoff) {
  buffer_.scores.resize(capacity_);
  buffer_.positions.resize(capacity_);
}

void Selector::offer(std::span<const float> scores, int first_position) {
  append(scores, [first_position](std::size_t i) { return first_position + static_cast<int>(i); });
}

void Selector::offer(std::span<const float> scores, std::span<const std::int32_t> positions) {
  append(scores, [positions](std::size_t i) { return positions[i]; });
}

Picks Selector::finish() {
  if (size_ > k_) keep_best();
  const auto count = static_cast<std::ptrdiff_t>(size_);
  return {{buffer_.scores.begin(), buffer_.scores.begin() + count},
          {buffer_.positions.begin(), buffer_.positions.begin() + count}};
}

template <class PositionOf>
void Selector::append(std::span<const float> scores, PositionOf position_of) {
  for (std::size_t i = 0; i < scores.size();) {
    if (size_ + kMinSpareCandidates / 4 > capacity_) keep_best();
    const std::size_t end = std::min(scores.size(), i + capacity_ - size_);
    const float threshold = threshold_;
    std::size_t size = size_;
    // Write every score and count those that pass: a branch here could not be predicted. A score that only equals the
    // threshold has lost to a lower position.
    for (; i < end; ++i) {
      const float score = scores[i];
      buffer_.scores[size] = score;
      buffer_.positions[size] = position_of(i);
      size += static_cast<std::size_t>(score > threshold);
    }
    size_ = size;
  }
}

void Selector::keep_best() {
  const std::span<const float> scores(buffer_.scores.data(), size_);
  ranks_.resize(size_);
  std::ranges::transform(scores, ranks_.begin(), rank_of);
  const Cut cut = find_cut(ranks_, k_);
  const float threshold = score_of(cut.rank);

  std::size_t kept = 0;
  std::size_t ties = 0;
  for (std::size_t i = 0; i < scores.size(); ++i) {
    const float score = scores[i];
    buffer_.scores[kept] = score;
    buffer_.positions[kept] = buffer_.positions[i];
    kept += static_cast<std::size_t>(score > threshold);
    if (score == threshold && ties++ < cut.num_ties) ++kept;
  }
  size_ = kept;
  threshold_ = threshold;
}

Picks merge_picks(std::span<Picks> stretches, int k) {
  if (stretches.size() == 1) return std::move(stretches[0]);
  Selector selector(k);
  for (Picks& picks : stretches) selector.offer(std::exchange(picks, {}));
  return selector.finish();
}

}  // namespace kvsieve::cpu

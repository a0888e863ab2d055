// Exact top-k of a stream of scores on one CPU thread, in memory that depends on k alone.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <span>
#include <vector>

namespace kvsieve::cpu {

// Scores and their positions, in ascending position.
struct Picks {
  std::vector<float> scores;
  std::vector<std::int32_t> positions;
};

// Buffers the scores that beat a running threshold. When the buffer fills it keeps the best k, and the worst of those
// becomes the threshold, so the cost per score is bounded whatever their order.
//
// Offer scores in ascending position. Equal scores go to the lower position, -0.0 equals 0.0, and NaN and -inf are
// never picked. The thread must not treat subnormals as zero; a task of parallel_for never does.
//
// To select on several threads, give each a selector and a stretch of the row, then offer their picks to one more.
class Selector {
 public:
  // Only scores above `cutoff` can be picked.
  explicit Selector(int k, float cutoff = -std::numeric_limits<float>::infinity());

  void offer(std::span<const float> scores, int first_position);
  void offer(std::span<const float> scores, std::span<const std::int32_t> positions);
  void offer(const Picks& picks) { offer(picks.scores, picks.positions); }

  // A score that does not beat this need not be offered.
  [[nodiscard]] float threshold() const { return threshold_; }

  // The best k of all that was offered, or fewer if fewer can be picked.
  [[nodiscard]] Picks finish();

 private:
  template <class PositionOf>
  void append(std::span<const float> scores, PositionOf position_of);
  void keep_best();

  std::size_t k_;
  std::size_t capacity_;
  std::size_t size_ = 0;  // the candidates in buffer_
  float threshold_;
  Picks buffer_;
  std::vector<std::uint32_t> ranks_;  // scratch for keep_best
};

// The best k of a row, from those of its stretches, whose memory it frees.
Picks merge_picks(std::span<Picks> stretches, int k);

}  // namespace kvsieve::cpu

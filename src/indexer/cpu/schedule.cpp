#include "indexer/cpu/schedule.h"

#include <algorithm>
#include <numeric>

#include "base/portability.h"
#include "cpu/threads.h"

namespace kvsieve::cpu {
namespace {

constexpr int kPiecesPerThread = 8;  // several, so that a thread that runs slowly or starts late takes fewer
constexpr int kMinPieceKeys = 768;   // each piece decodes its query anew, and a smaller job is not worth a thread
constexpr int kOutputsPerKey = 64;   // about as many outputs are written in the time that one key is scored

}  // namespace

Schedule make_schedule(std::span<const int> lengths, std::int64_t num_outputs, int num_threads, int grain) {
  const std::int64_t num_keys = std::accumulate(lengths.begin(), lengths.end(), std::int64_t{0});
  Schedule schedule;
  if (num_keys + num_outputs / kOutputsPerKey > kMinPieceKeys) schedule.num_threads = thread_count(num_threads);

  // A row that is split is longer than a piece, so rounding up at most doubles the number of its pieces.
  const int wanted_pieces =
      schedule.num_threads == 1 ? 1 : std::min(schedule.num_threads * kPiecesPerThread, Schedule::kMaxSplitPieces / 2);
  const auto piece_keys = std::max<std::int64_t>(ceil_div<std::int64_t>(num_keys, wanted_pieces), kMinPieceKeys);

  schedule.pieces.reserve(lengths.size());
  for (int row = 0; row < std::ssize(lengths); ++row) {
    const int length = lengths[row];
    const std::int64_t num_grains = ceil_div(length, grain);
    const int count = std::max(static_cast<int>(ceil_div<std::int64_t>(length, piece_keys)), 1);
    const auto start = [&](int index) {
      return std::min(static_cast<int>(num_grains * index / count) * grain, length);
    };
    for (int index = 0; index < count; ++index) {
      schedule.pieces.push_back({row, start(index), start(index + 1), index, count});
    }
  }
  return schedule;
}

}  // namespace kvsieve::cpu

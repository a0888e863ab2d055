// The indexer on the CPU. Threads take pieces of rows; the last to finish a piece of a row writes that row's picks.
#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <optional>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "indexer/backends.h"
#include "indexer/cpu/row_scorer.h"
#include "indexer/cpu/schedule.h"
#include "kvsieve/limits.h"
#include "select/cpu_selector.h"

namespace kvsieve::cpu {
namespace {

constexpr float kNoScore = -std::numeric_limits<float>::infinity();
constexpr int kKeysPerOffer = 64 * kTileKeys;
static_assert(kKeysPerOffer % kMaxCandidateSize == 0);

std::vector<int> row_lengths(const IndexerParams& params) {
  std::vector<int> lengths(params.num_rows);
  for (int row = 0; row < params.num_rows; ++row) lengths[row] = params.length(row);
  return lengths;
}

// Writes each of a piece's scores at its position in `row_scores`.
void score_piece(SimdLevel level, const IndexerParams& params, const Piece& piece, float* row_scores) {
  if (piece.begin == piece.end) return;
  make_row_scorer(level, params, piece.row)->score(piece.begin, {row_scores + piece.begin, row_scores + piece.end});
}

// Offers the maxima of the whole blocks among `scores` that are ranked, and overwrites the scores.
void offer_maxima(Selector& selector, const WantedCandidates& wanted, int num_ranked, std::span<float> scores,
                  int first_position) {
  const int first = first_position >> wanted.shift;
  const int count = std::clamp(num_ranked - first, 0, static_cast<int>(scores.size()) >> wanted.shift);
  for (int i = 0; i < count; ++i) {
    float best = kNoScore;
    for (const float score : scores.subspan(i << wanted.shift, wanted.size())) best = std::max(best, score);  // not NaN
    scores[i] = best;
  }
  selector.offer(scores.first(count), first);
}

// Returns the best keys, and if the row ranks its blocks, the best of those.
std::pair<Picks, Picks> select_in_piece(SimdLevel level, const IndexerParams& params, const Piece& piece, int k,
                                        const TopkOptions& options, int length) {
  const WantedCandidates& wanted = options.wanted;
  const int num_ranked = wanted.num_ranked(length);
  const TableLine line = params.table_line(piece.row);
  const auto scorer = make_row_scorer(level, params, piece.row);
  Selector keys(k);
  std::optional<Selector> blocks;
  if (num_ranked > 0) blocks.emplace(wanted.num_chosen());
  std::array<float, kKeysPerOffer> buffer{};
  for (int begin = piece.begin; begin < piece.end; begin += kKeysPerOffer) {
    const auto scores = std::span(buffer).first(std::min(kKeysPerOffer, piece.end - begin));
    scorer->score(begin, scores);
    options.keep.mark(params.cache, line, length, begin, begin + static_cast<int>(scores.size()), scores.data());
    keys.offer(scores, begin);
    if (blocks) offer_maxima(*blocks, wanted, num_ranked, scores, begin);
  }
  return {keys.finish(), blocks ? blocks->finish() : Picks{}};
}

void write_candidates(const IndexerParams& params, const WantedCandidates& wanted, int row, std::span<Picks> pieces) {
  const int length = WantedCandidates::length_of(params, row);
  const bool chooses = wanted.num_ranked(length) > 0;
  const auto chosen = chooses ? merge_picks(pieces, wanted.num_chosen()).positions : std::vector<std::int32_t>{};
  for (int i = 0; i < wanted.count; ++i) {
    wanted.out.row(row)[i] =
        chooses ? wanted.entry(i, length, static_cast<int>(chosen.size()), [&](int j) { return chosen[j]; })
                : wanted.entry(i, length);
  }
}

// Writes a row's outputs: the seen keys among `count` candidates, packed, then the padding.
template <class PositionOf>
void write_row(const IndexerParams& params, const TopkParams& topk, int row, int count, PositionOf position_of,
               const float* candidate_scores) {
  std::int32_t* slots = topk.slots.row(row);
  std::int32_t* positions = topk.positions.data != nullptr ? topk.positions.row(row) : nullptr;
  float* scores = topk.scores.data != nullptr ? topk.scores.row(row) : nullptr;
  const PagedCache cache = params.cache;
  const TableLine line = count > 0 ? params.table_line(row) : TableLine{};

  int size = 0;
  for (int i = 0; i < count; ++i) {
    const int position = position_of(i);
    const int slot = line.slot(cache, position);
    if (slot < 0) continue;
    slots[size] = topk.result(params, row, slot, position);
    if (positions != nullptr) positions[size] = position;
    if (scores != nullptr) scores[size] = candidate_scores[i];
    ++size;
  }
  std::fill(slots + size, slots + topk.k, -1);
  if (positions != nullptr) std::fill(positions + size, positions + topk.k, -1);
  if (scores != nullptr) std::fill(scores + size, scores + topk.k, kNoScore);
}

}  // namespace

void index_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                const Context& context) {
  const WantedCandidates& wanted = options.wanted;
  const SimdLevel level = simd_level();
  const bool wants_scores = topk.scores.data != nullptr;
  const std::vector<int> lengths = row_lengths(params);
  const auto selects = [&](int length) { return length > topk.k || wanted.num_ranked(length) > 0; };
  std::vector<int> keys_to_score = lengths;
  if (!wants_scores) std::ranges::replace_if(keys_to_score, std::not_fn(selects), 0);
  const Schedule schedule = make_schedule(keys_to_score, std::int64_t{params.num_rows} * (topk.k + wanted.count),
                                          context.num_threads, std::lcm(kTileKeys, wanted.size()));

  std::vector<Picks> piece_picks(schedule.pieces.size());
  std::vector<Picks> piece_blocks(schedule.pieces.size());
  std::vector<std::atomic<int>> pieces_done(params.num_rows);
  parallel_for(std::ssize(schedule.pieces), schedule.num_threads, [&](std::int64_t task) {
    const Piece& piece = schedule.pieces[task];
    const int row = piece.row;
    const int length = lengths[row];

    // A short row keeps every seen key. Its scores fit the output, where they are packed in place.
    float* short_scores = length <= topk.k && wants_scores ? topk.scores.row(row) : nullptr;
    if (short_scores != nullptr) score_piece(level, params, piece, short_scores);
    if (selects(length)) {
      std::tie(piece_picks[task], piece_blocks[task]) = select_in_piece(level, params, piece, topk.k, options, length);
    }

    // The count also orders memory: the last thread to add to it sees what the others wrote for the row.
    if (++pieces_done[row] < piece.num_in_row) return;
    const auto of_row = [&](std::span<Picks> all) { return all.subspan(task - piece.index, piece.num_in_row); };
    if (wanted.given()) write_candidates(params, wanted, row, of_row(piece_blocks));
    if (length <= topk.k) return write_row(params, topk, row, length, [](int i) { return i; }, short_scores);
    const Picks picks = merge_picks(of_row(piece_picks), topk.k);
    const int count = static_cast<int>(picks.positions.size());
    write_row(params, topk, row, count, [&](int i) { return picks.positions[i]; }, picks.scores.data());
  });
}

void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context) {
  const SimdLevel level = simd_level();
  const std::vector<int> lengths = row_lengths(params);
  const Schedule schedule =
      make_schedule(lengths, scores.clean ? params.num_rows * scores.width : 0, context.num_threads);

  parallel_for(std::ssize(schedule.pieces), schedule.num_threads, [&](std::int64_t task) {
    const Piece& piece = schedule.pieces[task];
    float* columns = scores.scores.row(piece.row);
    const int first_column = scores.first_column(params, piece.row);
    score_piece(level, params, piece, columns + first_column);
    if (!scores.clean) return;
    // Each piece also fills its share of what lies before the row's start and past its end.
    const auto fill_share = [&](std::int64_t begin, std::int64_t end) {
      const auto cut = [&](int index) { return columns + begin + (end - begin) * index / piece.num_in_row; };
      std::fill(cut(piece.index), cut(piece.index + 1), kNoScore);
    };
    fill_share(0, first_column);
    fill_share(first_column + lengths[piece.row], scores.width);
  });
}

}  // namespace kvsieve::cpu

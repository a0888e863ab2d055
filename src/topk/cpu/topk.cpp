// topk on the CPU. Threads take pieces of rows; the last to finish a piece of a row writes that row's picks.
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <span>
#include <vector>

#include "cpu/simd.h"
#include "cpu/threads.h"
#include "topk/backends.h"
#include "topk/cpu/row_selection.h"

namespace kvsieve::cpu {
namespace {

constexpr int kPiecesPerThread = 2;
constexpr int kMinPieceScores = 32768;  // a smaller job is not worth a thread
constexpr int kScoresPerPick = 16;      // about as many scores are read in the time that one pick takes

// One of the `num_in_row` equal parts of a row, which are adjacent in the list of pieces.
struct Piece {
  int row = 0;
  int index = 0;
  int num_in_row = 1;
};

std::int64_t count_scores(const SelectionParams& params) {
  std::int64_t count = 0;
  for (int row = 0; row < params.num_rows; ++row) count += params.score_row(row).length;
  return count;
}

// Each piece finds k picks of its own, so a row is cut only if it is a large share of the work.
std::vector<Piece> cut_rows(const SelectionParams& params, std::int64_t num_scores, int num_threads) {
  const std::int64_t share = num_scores / (num_threads == 1 ? 1 : num_threads * kPiecesPerThread);
  const auto piece_scores = std::max<std::int64_t>(share, std::max(kMinPieceScores, params.k * kScoresPerPick));
  std::vector<Piece> pieces;
  pieces.reserve(params.num_rows);
  for (int row = 0; row < params.num_rows; ++row) {
    const int count = std::max(static_cast<int>(params.score_row(row).length / piece_scores), 1);
    for (int index = 0; index < count; ++index) pieces.push_back({row, index, count});
  }
  return pieces;
}

// Adds the lowest seen positions that are not picked yet, until there are k or no more.
void fill_up(std::vector<std::int32_t>& picks, const ResultMap& map, int length, int k) {
  const std::ptrdiff_t num_picked = std::ssize(picks);
  std::ptrdiff_t next = 0;
  for (int position = 0; position < length && std::ssize(picks) < k; ++position) {
    if (next < num_picked && picks[next] == position) {
      ++next;
    } else if (map.sees(position)) {
      picks.push_back(position);
    }
  }
  std::ranges::inplace_merge(picks, picks.begin() + num_picked);
}

void write_picks(const SelectionParams& params, int row, const ResultMap& map, std::span<const std::int32_t> picks) {
  const auto write = [&](std::int32_t* out, auto result_of) {
    std::fill(std::ranges::transform(picks, out, result_of).out, out + params.k, -1);
  };
  write(params.out_row(row), [&](int position) { return map.result(position); });
  if (params.out_positions != nullptr) write(params.out_positions + row * params.out_positions_stride, std::identity{});
}

void write_block_pages(const SelectionParams& params, int row, std::span<const std::int32_t> blocks) {
  const int count = static_cast<int>(blocks.size());
  const int pages_per_block = params.block_pages.pages_per_block;
  std::int32_t* entry = params.block_pages.page_table + std::int64_t{row} * params.k * pages_per_block;
  for (int i = 0; i < params.k; ++i) {
    for (int page = 0; page < pages_per_block; ++page)
      *entry++ = params.block_page(row, i < count ? blocks[i] : -1, page);
  }
  params.block_pages.key_counts[row] = params.key_count(row, count, count > 0 ? blocks.back() : -1);
}

// `picks` are those that a row's scores have earned.
void finish_row(const SelectionParams& params, int row, int length, std::vector<std::int32_t> picks) {
  const ResultMap map = params.result_map(row);
  if (params.fills) fill_up(picks, map, length, params.k);
  if (params.block_pages.page_table != nullptr) return write_block_pages(params, row, picks);
  write_picks(params, row, map, picks);
}

}  // namespace

void topk(const SelectionParams& params, const Context& context) {
  const Scan scan = scan_for(simd_level());
  const std::int64_t num_scores = count_scores(params);
  const std::int64_t work = num_scores + std::int64_t{params.num_rows} * params.k * kScoresPerPick;
  const int num_threads = work > kMinPieceScores ? thread_count(context.num_threads) : 1;
  const std::vector<Piece> pieces = cut_rows(params, num_scores, num_threads);

  const bool any_is_cut = std::ssize(pieces) > params.num_rows;
  std::vector<Picks> piece_picks(any_is_cut ? pieces.size() : 0);
  std::vector<std::atomic<int>> pieces_done(any_is_cut ? params.num_rows : 0);
  parallel_for(std::ssize(pieces), num_threads, [&](std::int64_t task) {
    const Piece& piece = pieces[task];
    const int row = piece.row;
    const int length = params.score_row(row).length;
    if (!params.needs_scores(length)) return finish_row(params, row, length, {});

    const auto cut = [&](int index) { return static_cast<int>(std::int64_t{length} * index / piece.num_in_row); };
    Picks picks = select_in_row(scan, params, row, cut(piece.index), cut(piece.index + 1));
    if (piece.num_in_row > 1) {
      piece_picks[task] = std::move(picks);
      // The count also orders memory: the last thread to add to it sees the others' picks.
      if (++pieces_done[row] < piece.num_in_row) return;
      picks = merge_picks(std::span(piece_picks).subspan(task - piece.index, piece.num_in_row), params.k);
    }
    finish_row(params, row, length, std::move(picks.positions));
  });
}

}  // namespace kvsieve::cpu

#include "attention/cpu/tile_queue.h"

#include <algorithm>
#include <memory>
#include <span>
#include <vector>

#include "attention/cpu/attender.h"
#include "cpu/threads.h"

namespace kvsieve::cpu {
namespace {

constexpr std::size_t kTilesAtOnce = 8192;
constexpr int kSharesPerThread = 4;   // a tile that costs more than one share is split
constexpr int kStatesPerThread = 16;  // the segments of split tiles that wait to be joined
constexpr int kTileCost = 32;         // reading a tile's queries and writing its results, in keys
constexpr int kLeastCostForThreads = 256;

struct Job {
  const QueryParams& params;
  const KeySource& source;
  SimdLevel level;
  int num_threads;
};

// Uninitialised.
std::unique_ptr<SoftmaxState[]> new_states(std::size_t count) {
  return std::make_unique_for_overwrite<SoftmaxState[]>(count);
}

void run_whole(const Job& job, const QueryTile& tile) {
  const auto states = new_states(2);
  SoftmaxState& total = states[0];
  total.clear();
  if (tile.length > 0) {
    const auto attender = make_attender(job.level, job.params, job.source, tile);
    for (int segment = 0; segment < tile.num_segments(); ++segment) {
      attender->attend(segment, states[1]);
      total.join(states[1]);
    }
  }
  total.write(job.params, tile);
}

// Threads take single segments, a round at a time, which bounds the memory for their states.
void run_split(const Job& job, std::span<const QueryTile> tiles) {
  struct Piece {
    std::size_t tile;
    int segment;
  };
  const std::size_t round_size = std::size_t{kStatesPerThread} * job.num_threads;
  const auto totals = new_states(tiles.size());
  const auto states = new_states(round_size);
  std::vector<Piece> pieces;

  const auto run_round = [&] {
    parallel_for(std::ssize(pieces), job.num_threads, [&](std::int64_t i) {
      make_attender(job.level, job.params, job.source, tiles[pieces[i].tile])->attend(pieces[i].segment, states[i]);
    });
    // The task of a tile's first piece joins them all.
    parallel_for(std::ssize(pieces), job.num_threads, [&](std::int64_t i) {
      const std::size_t tile = pieces[i].tile;
      if (i > 0 && pieces[i - 1].tile == tile) return;
      if (pieces[i].segment == 0) totals[tile].clear();
      for (; i < std::ssize(pieces) && pieces[i].tile == tile; ++i) totals[tile].join(states[i]);
      if (pieces[i - 1].segment + 1 == tiles[tile].num_segments()) totals[tile].write(job.params, tiles[tile]);
    });
    pieces.clear();
  };
  for (std::size_t tile = 0; tile < tiles.size(); ++tile) {
    for (int segment = 0; segment < tiles[tile].num_segments(); ++segment) {
      if (pieces.size() == round_size) run_round();
      pieces.push_back({tile, segment});
    }
  }
  run_round();
}

void run_tiles(Job job, std::span<QueryTile> tiles) {
  std::int64_t cost = 0;
  for (const QueryTile& tile : tiles) cost += tile.length + kTileCost;
  if (cost < kLeastCostForThreads) job.num_threads = 1;

  // Longest first, so that threads end together.
  std::ranges::stable_sort(tiles, std::ranges::greater{}, &QueryTile::length);
  const std::int64_t share = job.num_threads == 1 ? cost : cost / job.num_threads / kSharesPerThread;
  const auto is_split = [&](const QueryTile& tile) { return tile.length > share && tile.num_segments() > 1; };
  const auto num_split = static_cast<std::size_t>(std::ranges::count_if(tiles, is_split));

  if (num_split > 0) run_split(job, tiles.first(num_split));
  const auto whole = tiles.subspan(num_split);
  parallel_for(std::ssize(whole), job.num_threads, [&](std::int64_t i) { run_whole(job, whole[i]); });
}

}  // namespace

TileQueue::TileQueue(const QueryParams& params, const KeySource& source, const Context& context)
    : params_(params), source_(source), level_(simd_level()), num_threads_(thread_count(context.num_threads)) {}

void TileQueue::add(const QueryTile& tile) {
  tiles_.push_back(tile);
  if (tiles_.size() == kTilesAtOnce) flush();
}

void TileQueue::flush() {
  run_tiles({params_, source_, level_, num_threads_}, tiles_);
  tiles_.clear();
}

}  // namespace kvsieve::cpu

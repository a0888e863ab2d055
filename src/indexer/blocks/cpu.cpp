// Block maxima on the CPU. A task takes a few blocks of one row.
#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <vector>

#include "cpu/threads.h"
#include "formats/elements.h"
#include "formats/fp8.h"
#include "indexer/blocks/maxima.h"
#include "indexer/cpu/schedule.h"
#include "kvsieve/indexer.h"

namespace kvsieve::cpu {
namespace {

constexpr int kMaxDim = 256;
using Vector = std::array<float, kMaxDim>;

void decode(UnscaledKeys format, const std::uint8_t* bytes, Vector& values) {
  static constexpr std::array<float, 256> kE4m3 = byte_values(e4m3_to_float);
  if (!format.is_bfloat16) {
    std::transform(bytes, bytes + format.dim, values.begin(), [](std::uint8_t byte) { return kE4m3[byte]; });
    return;
  }
  std::array<std::uint16_t, kMaxDim> bits{};
  std::memcpy(bits.data(), bytes, format.bytes());
  std::transform(bits.begin(), bits.begin() + format.dim, values.begin(), widen<DType::kBFloat16>);
}

// In a fixed order, which compilers can keep in vectors.
float dot(const Vector& left, const Vector& right, int dim) {
  constexpr int kLanes = 16;
  std::array<float, kLanes> sums{};
  for (int first = 0; first < dim; first += kLanes) {
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += left[first + lane] * right[first + lane];
  }
  return std::accumulate(sums.begin(), sums.end(), 0.0F);
}

void write_piece(const BlockMaxima& maxima, int row, int begin, int end) {
  const PagedParams& params = maxima.indexer;
  const int num_blocks = maxima.slab.lengths[maxima.slab.list_of(row)];
  const TableLine line = params.table_line(row);
  std::vector<Vector> heads(params.num_heads);
  for (int head = 0; head < params.num_heads; ++head) decode(maxima.format, params.query(row, head), heads[head]);

  Vector key{};
  for (int block = begin >> maxima.picks.shift; block < maxima.picks.blocks_in(end); ++block) {
    std::array<float, kMaxBlockHeads> best{};
    best.fill(maxima.picks.rank(block, num_blocks, -INFINITY));
    const int block_end = best[0] == INFINITY ? 0 : std::min(end, (block + 1) << maxima.picks.shift);  // if kept
    for (int position = block << maxima.picks.shift; position < block_end; ++position) {
      const int slot = line.slot(params.cache, position);
      if (slot < 0) continue;
      decode(maxima.format, maxima.format.values(params.cache, slot), key);
      for (int head = 0; head < params.num_heads; ++head) {
        const float score = dot(heads[head], key, maxima.format.dim);
        if (std::isfinite(score)) best[head] = std::max(best[head], score);
      }
    }
    for (int head = 0; head < params.num_heads; ++head)
      maxima.slab.ranks_of(maxima.slab.list_of(row) + head)[block] = best[head];
  }
}

}  // namespace

void write_maxima(const BlockMaxima& maxima, const Context& context) {
  std::vector<int> lengths;
  for (int row = maxima.slab.rows.begin; row < maxima.slab.rows.end; ++row) {
    lengths.push_back(WantedCandidates::length_of(maxima.indexer, row));
    maxima.write_lengths(row, maxima.picks.blocks_in(lengths.back()));
  }
  const Schedule schedule = make_schedule(lengths, 0, context.num_threads, 1 << maxima.picks.shift);
  parallel_for(std::ssize(schedule.pieces), schedule.num_threads, [&](std::int64_t task) {
    const Piece& piece = schedule.pieces[task];
    if (piece.begin < piece.end) write_piece(maxima, maxima.slab.rows.begin + piece.row, piece.begin, piece.end);
  });
}

}  // namespace kvsieve::cpu

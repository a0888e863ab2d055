// Writes index_topk's outputs.
#pragma once

#include <cmath>
#include <cstdint>

#include "cuda/team.cuh"
#include "indexer/params.h"
#include "select/candidate_list.cuh"

namespace kvsieve::gpu {

// Writes one entry of a row; slot -1 is padding.
template <class Params>
__device__ void write_pick(const Params& params, const TopkParams& topk, int row, int index, int slot, int position,
                           float score) {
  topk.slots.row(row)[index] = topk.result(params, row, slot, position);
  if (topk.positions.data != nullptr) topk.positions.row(row)[index] = position;
  if (topk.scores.data != nullptr) topk.scores.row(row)[index] = score;
}

// Writes single entries of a row from candidates whose tags are positions, or slots if there is no `line`.
template <class Params>
class PickWriter {
 public:
  __device__ PickWriter(const Params& params, const TopkParams& topk, int row, const TableLine* line,
                        Candidates candidates)
      : params_(params),
        topk_(topk),
        row_(row),
        has_line_(line != nullptr),
        line_(has_line_ ? *line : TableLine{}),
        candidates_(candidates) {}

  // An index of -1 is padding.
  __device__ void operator()(int entry, int index) const {
    const int tag = index >= 0 ? candidates_.tags[index] : -1;
    write_pick(params_, topk_, row_, entry, has_line_ && tag >= 0 ? line_.slot(params_.cache, tag) : tag, tag,
               index >= 0 ? candidates_.scores[index] : -INFINITY);
  }

 private:
  const Params& params_;
  const TopkParams& topk_;
  int row_;
  bool has_line_;
  TableLine line_;
  Candidates candidates_;
};

// Whether a row's whole output can be written 16 bytes of slots at a time.
__device__ __forceinline__ bool takes_four_slots(const TopkParams& topk, int row) {
  return topk.positions.data == nullptr && topk.scores.data == nullptr && (topk.k & 3) == 0 &&
         reinterpret_cast<std::uintptr_t>(topk.slots.row(row)) % 16 == 0;
}

// The team writes a row from a list's picks, if takes_four_slots(). `result` turns a tag into what the row gets.
template <class Result>
__device__ void write_four_slots(const TopkParams& topk, int row, const CandidateList& list, int count, Result result) {
  int* results = topk.slots.row(row);
  list.for_four_picks(count, topk.k, [&](int i, float4, int4 tags) {
    *reinterpret_cast<int4*>(results + i) = {result(tags.x), result(tags.y), result(tags.z), result(tags.w)};
  });
}

// The same for any outputs, with tags as PickWriter takes them.
template <class Params>
__device__ void write_each(const Params& params, const TopkParams& topk, int row, const TableLine* line,
                           const CandidateList& list, int count) {
  const PickWriter write(params, topk, row, line, list.entries());
#pragma unroll 1
  for (int i = Team::thread(); i < topk.k; i += Team::kThreads) write(i, i < count ? list.picks()[i] : -1);
}

// Either way, for tags that are positions.
__device__ inline void write_picks(const IndexerParams& params, const TopkParams& topk, int row, TableLine line,
                                   const CandidateList& list, int count) {
  if (!takes_four_slots(topk, row)) return write_each(params, topk, row, &line, list, count);
  if (params.is_flat()) {
    const auto offset = static_cast<unsigned>(topk.result(params, row, 0, 0));
    return write_four_slots(topk, row, list, count,
                            [&](int position) { return position >= 0 ? static_cast<int>(position + offset) : -1; });
  }
  write_four_slots(topk, row, list, count,
                   [&](int position) { return position >= 0 ? line.seen_slot(params.cache, position) : -1; });
}

}  // namespace kvsieve::gpu

// The last kernel of a launch with out_candidates. It writes the blocks of every row that the scoring kernel has not
// finished.
#pragma once

#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/costs.h"
#include "indexer/grouped/scratch.cuh"
#include "indexer/params.h"
#include "select/candidate_list.cuh"

namespace kvsieve::gpu {

// The team writes a row's candidates from a list's picks, whose tags are blocks.
__device__ inline void write_chosen_blocks(const WantedCandidates& wanted, int row, int length,
                                           const CandidateList& list, int count) {
  const auto chosen = [&](int i) { return list.entries().tags[list.picks()[i]]; };
#pragma unroll 1
  for (int i = Team::thread(); i < wanted.count; i += Team::kThreads) {
    wanted.out.row(row)[i] = wanted.entry(i, length, count, chosen);
  }
}

// `scratch` is that of the maxima.
void select_blocks(const DeviceFacts& device, const IndexerParams& indexer, const WantedCandidates& wanted,
                   const GroupScratch& scratch, const LaunchRows& rows, const Exchange& exchange,
                   const SelectGrid& grid, void* stream);

}  // namespace kvsieve::gpu

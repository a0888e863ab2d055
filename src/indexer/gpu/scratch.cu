#include "indexer/gpu/scratch.cuh"

#include <algorithm>
#include <cstdint>

#include "indexer/backends.h"
#include "indexer/grouped/scratch.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kFlagBytes = 16;

// What PieceMerge needs. It also leaves room for the tail of a piece, and for whole tiles beside k kept candidates.
int min_list_capacity(int k, int num_blocks) {
  return std::max(round_up(k, 4) + max_piece_size(k), max_shortlists_size(k, num_blocks));
}

// Larger than it must be, so that it fills less often.
int global_list_capacity(int k, int num_blocks) { return min_list_capacity(k, num_blocks) + 4096; }

WorkspacePart lists_part(int k, int blocks) {
  return Exchange(nullptr, k, blocks)
      .pieces_part()
      .then(blocks * candidate_list_bytes(global_list_capacity(k, blocks), k));
}

// The flag lies past all that either kernel writes.
WorkspacePart flag_part(int k, int blocks) {
  const WorkspacePart both{0, std::max(lists_part(k, blocks).end(), GroupScratch(nullptr, k, blocks).bytes())};
  return both.then(kFlagBytes, kFlagBytes);
}

}  // namespace

std::size_t index_topk_workspace_bytes(int k, int num_sms, bool shares_keys) {
  const int blocks = max_blocks(num_sms);
  return shares_keys ? flag_part(k, blocks).end() : lists_part(k, blocks).end();
}

int* prefix_flag(void* workspace, int k, int num_sms) { return flag_part(k, max_blocks(num_sms)).in<int>(workspace); }

TopkEpilogueParams plan_topk_epilogue(const TopkParams& topk, void* workspace, int num_sms,
                                      std::size_t spare_shared_bytes) {
  const int blocks = max_blocks(num_sms);
  TopkEpilogueParams epilogue{topk, Exchange(workspace, topk.k, blocks)};

  epilogue.list_capacity = shared_list_capacity(spare_shared_bytes, topk.k);
  if (epilogue.list_capacity < min_list_capacity(topk.k, blocks)) {
    epilogue.list_capacity = global_list_capacity(topk.k, blocks);
    epilogue.global_lists = lists_part(topk.k, blocks).in(workspace);
  }
  return epilogue;
}

}  // namespace kvsieve::gpu

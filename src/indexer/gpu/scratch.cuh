// Lays out index_topk's shared and global scratch memory. `num_sms` is the card's, whatever the budget: a launch may
// have fewer blocks than there is room for.
#pragma once

#include <cstddef>

#include "indexer/decode/topk_epilogue.cuh"
#include "indexer/params.h"

namespace kvsieve::gpu {

// Puts the candidate list in `spare_shared_bytes` if it fits there, and otherwise sets global_lists.
TopkEpilogueParams plan_topk_epilogue(const TopkParams& topk, void* workspace, int num_sms,
                                      std::size_t spare_shared_bytes);

// Where grouped_kernel tells decode_kernel whether it took the rows, in a workspace for rows that share keys.
int* prefix_flag(void* workspace, int k, int num_sms);

}  // namespace kvsieve::gpu

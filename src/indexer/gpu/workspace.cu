// The size of index_topk's workspace. `num_sms` is the card's, whatever the budget.
#include "indexer/backends.h"
#include "indexer/grouped/scratch.cuh"
#include "indexer/route.h"
#include "select/exchange.cuh"

namespace kvsieve::gpu {

std::size_t index_topk_workspace_bytes(int k, int num_sms, bool shares_keys) {
  const int blocks = max_blocks(num_sms);
  if (shares_keys || k > max_decode_k(Backend::kPortable)) return GroupScratch(nullptr, k, blocks).flag_part().end();
  return Exchange(nullptr, k, blocks).last_part().end();
}

}  // namespace kvsieve::gpu

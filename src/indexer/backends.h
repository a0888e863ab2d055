// The indexer's back ends. Arguments are checked, there is at least one row, and on CUDA the device is current.
#pragma once

#include <cstddef>

#include "indexer/params.h"
#include "kvsieve/context.h"

namespace kvsieve {

namespace cpu {
void index_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                const Context& context);
void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context);
}  // namespace cpu

// For the formats that route_scorer gives it.
namespace hopper {
void index_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                const Context& context);
void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context);
}  // namespace hopper

namespace portable {
void index_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                const Context& context);
void index_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context);

// Those two hand keys without scales on to these.
void unscaled_topk(const IndexerParams& params, const TopkParams& topk, const TopkOptions& options,
                   const Context& context);
void unscaled_scores(const IndexerParams& params, const ScoresParams& scores, const Context& context);
}  // namespace portable

namespace gpu {
// The scratch memory that index_topk needs on either GPU back end. It rises with k, is more if rows may
// share keys, and depends on no length.
std::size_t index_topk_workspace_bytes(int k, int num_sms, bool shares_keys);
}  // namespace gpu

}  // namespace kvsieve

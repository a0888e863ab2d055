#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "cuda/workspace.h"
#include "indexer/few_heads/ranks.h"
#include "kvsieve/indexer.h"
#include "kvsieve/topk.h"

namespace kvsieve::gpu {
namespace {

// A table so wide that a slab holds fewer would take more launches than it saves.
constexpr int kMinSlabRows = 32;

}  // namespace

bool pick_for_few_heads(FewHeadRanks ranks, OutputRows<std::int32_t> out, IndexArray offsets, Device device,
                        Context context, const PooledRows* pooled) {
  const IndexerParams& params = ranks.indexer;
  if (getenv("KB_OLD")) return false;
  if (!params.unscaled.given() || params.num_heads > kFewHeads) return false;
  if (params.max_length <= ranks.k || params.cache.num_pages == 0) return false;

  if (context.workspace_bytes < index_topk_workspace_bytes(device, ranks.k)) return false;

  // The slab follows what topk may use.
  RankSlab& slab = ranks.slab;
  slab.width = round_up(params.max_length, 32);
  context.workspace_bytes = std::max<std::size_t>(topk_workspace_bytes(device, 1, slab.width, ranks.k), zeros_part().end());
  const WorkspacePart room = WorkspacePart{}.then(context.workspace_bytes).then(0, RankSlab::kAlignment);
  int bytes = static_cast<int>(index_topk_workspace_bytes(device, ranks.k)) - room.offset;
  if (getenv("KB_MB")) bytes = atoi(getenv("KB_MB")) << 20;
  const int max_rows = slab.rows_in(bytes);
  if (max_rows < std::min(params.num_rows, kMinSlabRows)) return false;

  slab.for_each(params.num_rows, max_rows, room.in(context.workspace), [&] {
    write_ranks(ranks, context);
    if (pooled && getenv("KB_FUSE")) return select_pools(*pooled, slab, context);
    SelectionInputs inputs = slab.as_inputs(device);
    if (offsets.data != nullptr) {
      inputs.offsets = contiguous(offsets.shifted(slab.rows.begin * offsets.stride).data,
                                  offsets.is_int64 ? DType::kInt64 : DType::kInt32, {slab.num_rows()}, device);
      inputs.offsets.strides[0] = offsets.stride;
    }
    Tensor picks = contiguous(out.row(slab.rows.begin), DType::kInt32, {slab.num_rows(), ranks.k}, device);
    picks.strides[0] = out.row_stride;
    if (!getenv("KB_NOSEL")) topk(inputs, ranks.k, {picks}, context);
  });
  if (pooled && !getenv("KB_FUSE") && !getenv("KB_NOEXP")) expand_pools(*pooled, context);
  return true;
}

}  // namespace kvsieve::gpu

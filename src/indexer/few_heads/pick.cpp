#include "indexer/few_heads/pick.h"

#include <cstddef>
#include <cstdint>
#include <optional>

#include "cuda/context.h"
#include "cuda/device.h"
#include "indexer/few_heads/ranks.h"
#include "kvsieve/indexer.h"
#include "kvsieve/topk.h"

namespace kvsieve::gpu {
namespace {

// Calls select(slab, context) once each slab is ranked. The slab takes the workspace's end, and that context the rest.
template <class Select>
void rank_slabs(FewHeadRanks ranks, int max_rows, Device device, Context context, Select select) {
  if constexpr (kWithCuda) {
    const std::size_t rest =
        index_topk_workspace_bytes(device, ranks.k) - rank_room_bytes(card_facts(device.index).num_sms);
    context.workspace_bytes = rest - rest % RankSlab::kAlignment;
    void* room = static_cast<std::byte*>(context.workspace) + context.workspace_bytes;
    ranks.slab.for_each(ranks.indexer.num_rows, max_rows, room, [&] {
      write_ranks(ranks, context);
      select(ranks.slab, context);
    });
  }
}

// `out` gets positions, plus their row's offset if there are any.
void select_positions(const RankSlab& slab, int k, OutputRows<std::int32_t> out, const IndexArray& offsets,
                      Device device, const Context& context) {
  SelectionInputs inputs = slab.as_inputs(device);
  if (offsets.data != nullptr) {
    inputs.offsets = contiguous(offsets.shifted(slab.rows.begin * offsets.stride).data,
                                offsets.is_int64 ? DType::kInt64 : DType::kInt32, {slab.num_rows()}, device);
    inputs.offsets.strides[0] = offsets.stride;
  }
  Tensor picks = contiguous(out.row(slab.rows.begin), DType::kInt32, {slab.num_rows(), k}, device);
  picks.strides[0] = out.row_stride;
  topk(inputs, k, {picks}, context);
}

}  // namespace

std::optional<FewHeadsRoute> find_few_heads_route(const IndexerParams& params, int k, Device device,
                                                  const Context& context) {
  if constexpr (kWithCuda) {
    // The kernel reads slot 0 for an unseen key.
    if (device.type == DeviceType::kCuda && params.unscaled.given() && params.cache.num_pages > 0 &&
        context.workspace_bytes >= index_topk_workspace_bytes(device, k)) {
      return route_few_heads({params.num_rows, params.num_heads, params.max_length, k},
                             card_facts(device.index).num_sms);
    }
  }
  return std::nullopt;
}

void pick_flat_keys(const FewHeadsRoute& route, const IndexerParams& params, const TopkParams& topk, Device device,
                    const Context& context) {
  rank_slabs({params, route.slab, topk.k}, route.max_rows, device, context,
             [&](const RankSlab& slab, const Context& rest) {
               select_positions(slab, topk.k, topk.slots, topk.offsets, device, rest);
             });
}

void pick_pools(const FewHeadsRoute& route, const IndexerParams& params, const PooledRows& rows, Device device,
                const Context& context) {
  if constexpr (kWithCuda) {
    const bool uses_topk = topk_selects_pools(params.num_rows, params.max_length, params.expected_length,
                                              card_facts(device.index).num_sms);
    rank_slabs({params, route.slab, rows.k, rows.pool_size, rows.max_tokens}, route.max_rows, device, context,
               [&](const RankSlab& slab, const Context& rest) {
                 uses_topk ? select_positions(slab, rows.k, rows.out, {}, device, rest)
                           : select_pools(rows, slab, rest);
               });
    if (uses_topk) expand_pools(rows, context);
  }
}

}  // namespace kvsieve::gpu

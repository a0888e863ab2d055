// index_topk_blocks: for each slab of rows, the blocks' maxima go to scratch memory, and the next kernel selects from
// them.
#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "base/call_checks.h"
#include "base/checks.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/cache_checks.h"
#include "indexer/arguments.h"
#include "indexer/blocks/maxima.h"
#include "kvsieve/indexer.h"
#include "kvsieve/topk.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "index_topk_blocks";
constexpr int kCpuRoomBytes = 16 << 20;

IndexerParams check_block_inputs(const IndexerInputs& inputs) {
  Argument cache(kCall, "cache", inputs.cache);
  cache.dtype({DType::kBFloat16, DType::kFloat8E4M3});
  if (!is_unscaled_cache(inputs.cache)) cache.fail_shape("[pages, page_size, 128 or 256], keys without scales");
  const IndexerParams params = check_inputs(kCall, inputs);
  if (params.num_heads > kMaxBlockHeads) Argument(kCall, "q", inputs.q).fail_shape("1 to ", kMaxBlockHeads, " heads");
  if (inputs.weights.given()) fail(kCall, "got weights, expected none");
  if (inputs.candidates.given()) fail(kCall, "got candidates, which only index_topk takes");
  return params;
}

BlockPicks check_picks(const IndexerInputs& inputs, std::int64_t k, std::int64_t block_size, const Tensor& out) {
  const int count = check_range(kCall, "k", k, 1, kMaxK);
  if (block_size < kMinScoredBlockSize || block_size > kMaxBlockSize ||
      !std::has_single_bit(static_cast<unsigned>(block_size))) {
    fail(kCall, "block_size is ", block_size, ", expected a power of two from ", kMinScoredBlockSize, " to ",
         kMaxBlockSize);
  }
  const Argument q(kCall, "q", inputs.q);
  q.sibling("out", out).dtype({DType::kInt32}).shape({q.size(0), q.size(1), k}, &q).contiguous_from(2).disjoint_grid(k);
  return {count, std::countr_zero(static_cast<unsigned>(block_size)), check_keep(kCall, inputs.keep, count)};
}

void select_blocks(const BlockMaxima& maxima, const Tensor& out, Context context) {
  const BlockOutput blocks{static_cast<std::int32_t*>(out.data), out.strides[0], out.strides[1]};
  if constexpr (kWithCuda) {
    if (out.device.type == DeviceType::kCuda && maxima.picks.k <= gpu::kMaxWarpPicks)
      return gpu::select_few_blocks(maxima.slab, maxima.picks.k, blocks, context);
  }

  // In one call if the queries lie evenly in `out`, and otherwise in one for each head.
  const int heads = maxima.indexer.num_heads;
  const int calls = out.shape[0] == 1 || out.strides[0] == heads * out.strides[1] ? 1 : heads;
  context.workspace_bytes = 0;
  for (int head = 0; head < calls; ++head) {
    const SelectionInputs inputs = maxima.slab.as_inputs(out.device, head, calls);
    const std::int32_t* first = blocks.of(maxima.slab.rows.begin, head);
    Tensor picks = contiguous(first, DType::kInt32, {inputs.scores.shape[0], maxima.picks.k}, out.device);
    picks.strides[0] = out.strides[calls == heads ? 0 : 1];
    topk(inputs, maxima.picks.k, {picks}, context);
  }
}

void write_maxima(Backend backend, const BlockMaxima& maxima, const Context& context) {
  if constexpr (kWithCuda) {
    if (backend == Backend::kHopper && maxima.format.dim == hopper::kMaximaDim &&
        maxima.picks.shift == hopper::kMaximaBlockShift) {
      return hopper::write_maxima(maxima, context);
    }
    if (backend != Backend::kCpu) return portable::write_maxima(maxima, context);
  }
  cpu::write_maxima(maxima, context);
}

}  // namespace

void index_topk_blocks(const IndexerInputs& inputs, std::int64_t k, std::int64_t block_size, const Tensor& out,
                       const Context& context) {
  const IndexerParams params = check_block_inputs(inputs);
  BlockMaxima maxima(params, check_picks(inputs, k, block_size, out));
  RankSlab& slab = maxima.slab;
  const Device device = inputs.q.device;
  const Backend backend = choose_backend(kCall, device);
  const bool is_on_cpu = backend == Backend::kCpu;
  const auto bytes = static_cast<int>(index_topk_workspace_bytes(device, k));
  const Tensor workspace = check_workspace(kCall, context, bytes, maxima.picks.k);
  check_apart_from_inputs(kCall, inputs, {{"out", out}, {"workspace", workspace}});
  const gpu::WorkspacePart room = gpu::zeros_part().then(0, RankSlab::kAlignment);
  const int max_rows = is_on_cpu ? std::max(slab.rows_in(kCpuRoomBytes), 1) : slab.rows_in(bytes - room.offset);
  if (max_rows < 1) fail(kCall, "block_table holds ", params.max_length, " keys a row, expected fewer on this card");

  const CallScope scope(kCall, device, context);
  if (should_check_values(kCall, device, context)) check_values(kCall, inputs, params, context);
  std::vector<std::byte> cpu_memory(is_on_cpu ? slab.bytes_for(std::min(max_rows, params.num_rows)) : 0);
  slab.for_each(params.num_rows, max_rows, is_on_cpu ? cpu_memory.data() : room.in(context.workspace), [&] {
    write_maxima(backend, maxima, context);
    select_blocks(maxima, out, context);
  });
}

}  // namespace kvsieve

// index_topk_blocks: for each slab of rows, the blocks' maxima go to scratch memory, and topk selects from them.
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

// In one call if the queries lie evenly in `out`, and otherwise in one for each head.
void select_blocks(const BlockMaxima& maxima, const Tensor& out, Context context) {
  const int heads = maxima.indexer.num_heads;
  const int calls = out.shape[0] == 1 || out.strides[0] == heads * out.strides[1] ? 1 : heads;
  const std::int64_t count = maxima.num_queries() / calls;
  context.workspace_bytes = 0;
  for (int head = 0; head < calls; ++head) {
    const auto* first =
        static_cast<std::int32_t*>(out.data) + maxima.rows.begin * out.strides[0] + head * out.strides[1];
    SelectionInputs inputs{contiguous(maxima.ranks_of(head), DType::kFloat32, {count, maxima.width}, out.device),
                           contiguous(maxima.lengths + head, DType::kInt32, {count}, out.device)};
    Tensor picks = contiguous(first, DType::kInt32, {count, maxima.picks.k}, out.device);
    inputs.scores.strides[0] *= calls;
    inputs.lengths.strides[0] *= calls;
    picks.strides[0] = out.strides[calls == heads ? 0 : 1];
    topk(inputs, maxima.picks.k, {picks}, context);
  }
}

template <class WriteMaxima>
void pick(BlockMaxima maxima, void* memory, int max_rows, WriteMaxima write_maxima, const Tensor& out,
          const Context& context) {
  for (int begin = 0, count = 0; begin < maxima.indexer.num_rows; begin += count) {
    const int left = maxima.indexer.num_rows - begin;
    count = left / ((left - 1) / max_rows + 1);
    maxima.place({begin, begin + count}, memory);
    write_maxima(maxima, context);
    select_blocks(maxima, out, context);
  }
}

}  // namespace

void index_topk_blocks(const IndexerInputs& inputs, std::int64_t k, std::int64_t block_size, const Tensor& out,
                       const Context& context) {
  const IndexerParams params = check_block_inputs(inputs);
  const BlockMaxima maxima(params, check_picks(inputs, k, block_size, out));
  const Device device = inputs.q.device;
  const bool is_on_cpu = choose_backend(kCall, device) == Backend::kCpu;
  const auto bytes = static_cast<int>(index_topk_workspace_bytes(device, k));
  const Tensor workspace = check_workspace(kCall, context, bytes, maxima.picks.k);
  check_apart_from_inputs(kCall, inputs, {{"out", out}, {"workspace", workspace}});
  const gpu::WorkspacePart room = gpu::zeros_part().then(0, 16);
  const int max_rows = is_on_cpu ? std::max(maxima.rows_in(kCpuRoomBytes), 1) : maxima.rows_in(bytes - room.offset);
  if (max_rows < 1) fail(kCall, "block_table holds ", params.max_length, " keys a row, expected fewer on this card");

  const CallScope scope(kCall, device, context);
  if (should_check_values(kCall, device, context)) check_values(kCall, inputs, params, context);
  if constexpr (kWithCuda) {
    if (!is_on_cpu) return pick(maxima, room.in(context.workspace), max_rows, gpu::write_maxima, out, context);
  }
  std::vector<std::byte> memory(maxima.bytes_for(std::min(max_rows, params.num_rows)));
  pick(maxima, memory.data(), max_rows, cpu::write_maxima, out, context);
}

}  // namespace kvsieve

#include "attention/gqa/arguments.h"

#include <bit>
#include <cmath>

#include "attention/vector_checks.h"
#include "base/call_checks.h"
#include "cuda/value_checks.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

HeadCache check_head_cache(Argument& cache, const char* scale_name, const CacheScale& scale) {
  check_layout(cache, kCudaVectorAlignment);
  const std::int64_t bytes = cache.element_bytes();
  HeadCache checked{static_cast<const std::uint8_t*>(cache.tensor().data), bytes * cache.stride(0),
                    bytes * cache.stride(1), bytes * cache.stride(2), static_cast<float>(scale.value)};
  if (bytes > 1 && (scale.tensor.given() || scale.value != 1)) {
    fail(cache.call(), scale_name, " is given, expected none since ", cache.name(), " is not in float8");
  }
  if (!std::isnormal(checked.own_scale) || checked.own_scale < 0) {
    fail(cache.call(), scale_name, " is ", scale.value,
         ", expected a positive and finite number within the range of float32");
  }
  if (!scale.tensor.given()) return checked;

  Argument scales = cache.sibling(scale_name, scale.tensor).dtype({DType::kFloat32});
  if (scale.tensor.rank > 0) {
    scales.shape({scales.size(0) == 1 ? 1 : cache.size(2)}, &cache);
    checked.scales_stride = scales.stride(0);
  }
  checked.scales = static_cast<const float*>(scale.tensor.data);
  return checked;
}

void check_entries(const Argument& q, const char* name, const Tensor& tensor, GqaParams& params) {
  Argument entries = q.sibling(name, tensor).indices();
  const bool has_heads = tensor.rank == 3 && entries.size(1) != 1;
  if (has_heads) {
    entries.shape({params.num_rows, params.num_key_heads, "k"}, &q);
  } else {
    entries.shape_or_head({params.num_rows, "k"}, &q);
  }
  params.picks = {entries.index_array(tensor.rank - 1), entries.stride(0)};
  params.picks_head_stride = has_heads ? entries.stride(1) : 0;
  params.width = entries.count(tensor.rank - 1, kMaxRowLength / params.block_size, "of them in a row");
}

// Each entry that counts is -1 or below limit(row).
template <class Limit>
void check_entry_values(const char* call, const char* name, const GqaParams& params, const Limit& limit) {
  for (int row = 0; row < params.num_rows; ++row) {
    const int end = limit(row);
    for (int head = 0; head < params.num_key_heads; ++head) {
      const RowPicks picks = params.picks_of(row, head);
      for (int i = 0; i < picks.num_positions / params.block_size; ++i) {
        if (picks.entries[i] >= -1 && picks.entries[i] < end) continue;
        fail(call, "row ", row, ": entry ", i, " of ", name, " for key head ", head, " is ", picks.entries[i],
             ", expected -1 or one of the ", end, " ", name, " that the row may see");
      }
    }
  }
}

}  // namespace

GqaParams check_gqa(const char* call, const GqaInputs& inputs, const AttentionOutputs& outputs) {
  GqaParams params;
  Argument q = Argument(call, "q", inputs.q).dtype({DType::kBFloat16, DType::kFloat16}).shape({"rows", "heads", "dim"});
  if (q.size(2) != 128 && q.size(2) != 256) q.fail_shape("[rows, heads, 128 or 256]");
  if (q.size(1) < 1 || q.size(1) > kMaxHeads) q.fail_shape("1 to ", kMaxHeads, " heads");
  check_query_count(q, q.size(0), q.size(1));
  check_layout(q, kCudaVectorAlignment);
  params.num_rows = static_cast<int>(q.size(0));
  params.num_heads = static_cast<int>(q.size(1));
  params.head_dim = static_cast<int>(q.size(2));
  params.dtype = inputs.q.dtype;
  params.queries.latent = vectors_of<const std::uint16_t>(q);

  Argument keys = q.sibling("keys", inputs.keys).dtype({params.dtype, DType::kFloat8E4M3});
  keys.shape({"pages", "page_size", "key heads", params.head_dim}, &q);
  if (keys.size(2) < 1 || q.size(1) % keys.size(2) != 0) {
    keys.fail_shape("a number of key heads that divides q's ", q.size(1), " heads");
  }
  if (keys.size(1) < 1 || greater<std::int64_t>(keys.size(0), 1) > kMaxSlots / keys.size(1)) {
    keys.fail_shape("a page size of at least 1, and at most ", kMaxSlots, " slots");
  }
  Argument values = q.sibling("values", inputs.values).dtype({inputs.keys.dtype});
  values.shape({keys.size(0), keys.size(1), keys.size(2), keys.size(3)}, &keys);
  params.num_key_heads = static_cast<int>(keys.size(2));
  params.heads_per_key = params.num_heads / params.num_key_heads;
  params.is_fp8 = inputs.keys.dtype == DType::kFloat8E4M3;
  params.page_size = static_cast<int>(keys.size(1));
  params.num_slots = static_cast<int>(keys.size(0) * keys.size(1));
  params.keys = check_head_cache(keys, "k_scale", inputs.k_scale);
  params.values = check_head_cache(values, "v_scale", inputs.v_scale);

  params.scale_log2 = check_scale(call, inputs.sm_scale);
  params.lse_unit = lse_unit(inputs.natural_lse);
  params.batch_invariant = inputs.batch_invariant;
  check_results(q, outputs, params);
  return params;
}

void check_picks(const char* call, const GqaInputs& inputs, const PickedSlots& picks, GqaParams& params) {
  const Argument q(call, "q", inputs.q);
  check_entries(q, "slots", picks.slots, params);
  params.counts = q.optional_indices("slot_counts", picks.slot_counts, params.num_rows);
}

void check_picks(const char* call, const GqaInputs& inputs, const PickedBlocks& picks, GqaParams& params) {
  const Argument q(call, "q", inputs.q);
  params.has_blocks = true;
  params.block_size = check_range(call, "block_size", picks.block_size, 1, kMaxRowLength);
  check_entries(q, "blocks", picks.blocks, params);

  const auto page_size = static_cast<unsigned>(int{params.page_size});
  if (!std::has_single_bit(page_size))
    Argument(call, "keys", inputs.keys).fail_shape("a page size that is a power of two");
  IndexerParams& paging = params.paging;
  paging.num_rows = params.num_rows;
  paging.cache = {.num_pages = params.num_slots / params.page_size, .page_shift = std::countr_zero(page_size)};
  paging.seq_lens = q.sibling_indices("seq_lens", picks.seq_lens, params.num_rows);
  check_paging(q, {"q_indptr", picks.q_indptr, picks.block_table, picks.table_rows}, paging);
}

void check_values(const char* call, const PickedSlots& picks, GqaParams params, const Context& context) {
  HostMirror host(context);
  params.picks.first.data = host.data(picks.slots);
  params.counts.data = host.data(picks.slot_counts);
  check_entry_values(call, "slots", params, [&](int row) {
    if (picks.slot_counts.given()) check_element(call, "row", "slot_counts", params.counts, row, params.width);
    return params.num_slots;
  });
}

void check_values(const char* call, const PickedBlocks& picks, GqaParams params, const Context& context) {
  HostMirror host(context);
  IndexerParams& paging = params.paging;
  params.picks.first.data = host.data(picks.blocks);
  paging.seq_lens.data = host.data(picks.seq_lens);
  mirror_paging(call, {"q_indptr", picks.q_indptr, picks.block_table, picks.table_rows}, host, paging);
  const RowRange live = paging.live_rows();
  check_entry_values(call, "blocks", params, [&](int row) {
    if (row < live.begin || row >= live.end) return INT32_MAX;
    check_element(call, "row", "seq_lens", paging.seq_lens, row, paging.max_length);
    check_pages(call, paging, paging.request(row), paging.length(row), "row", row);
    return ceil_div(paging.length(row), int{params.block_size});
  });
}

}  // namespace kvsieve

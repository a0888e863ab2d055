#include "attention/sparse_arguments.h"

#include "attention/vector_checks.h"
#include "base/call_checks.h"
#include "base/checks.h"
#include "cuda/value_checks.h"
#include "formats/token_checks.h"

namespace kvsieve {
namespace {

// What the tensors of a SparseKeys are called in messages.
struct KeyNames {
  const char* ckv;
  const char* kpe;
  const char* slots;
  const char* slot_counts;
  const char* format;
};

constexpr KeyNames kNames{"ckv", "kpe", "slots", "slot_counts", "format"};
constexpr KeyNames kExtraNames{"extra_ckv", "extra_kpe", "extra_slots", "extra_slot_counts", "extra_format"};

SlotList check_keys(TokenFormat format, const Argument& q_nope, const Tensor& q_pe, const SparseKeys& keys,
                    const KeyNames& names) {
  const TokenCache cache = check_cache(format, q_nope, q_pe, check_cache_dtype(q_nope, names.ckv, keys.ckv),
                                       {keys.format, names.format}, names.kpe, keys.kpe);
  const std::int64_t rows = q_nope.size(0);
  const Argument slots = q_nope.sibling(names.slots, keys.slots).indices().shape_or_head({rows, "k"}, &q_nope);
  const int last_dim = keys.slots.rank - 1;
  return {cache, slots.index_array(last_dim), slots.stride(0), slots.count(last_dim, kMaxRowLength, "slots in a row"),
          q_nope.optional_indices(names.slot_counts, keys.slot_counts, rows)};
}

SlotList check_extra(const Argument& q_nope, const SparseAttentionInputs& inputs, TokenFormat format) {
  const SparseKeys& extra = inputs.extra;
  const auto refuse_if = [&](bool is_wrong, const char* given, const char* missing) {
    if (is_wrong) fail(q_nope.call(), "got ", given, " without ", missing, ", expected ", missing, " too");
  };
  if (!extra.ckv.given()) {
    refuse_if(extra.kpe.given(), kExtraNames.kpe, kExtraNames.ckv);
    refuse_if(extra.slots.given(), kExtraNames.slots, kExtraNames.ckv);
    refuse_if(extra.slot_counts.given(), kExtraNames.slot_counts, kExtraNames.ckv);
    refuse_if(extra.format.has_value(), kExtraNames.format, kExtraNames.ckv);
    return {};
  }
  refuse_if(!extra.slots.given(), kExtraNames.ckv, kExtraNames.slots);

  if (is_packed(extra.ckv.dtype) != is_packed(format)) {
    fail<TypeError>(q_nope.call(), "extra_ckv has dtype ", name(extra.ckv.dtype), ", expected ",
                    name(inputs.keys.ckv.dtype), " to match ckv");
  }
  return check_keys(format, q_nope, inputs.q_pe, extra, kExtraNames);
}

void check_list_values(const char* call, const SparseKeys& keys, const KeyNames& names, SlotList list, int num_rows,
                       const Context& context) {
  HostMirror host(context);
  list.slots.data = host.data(keys.slots);
  list.counts.data = host.data(keys.slot_counts);
  for (int row = 0; row < num_rows; ++row) {
    if (list.counts.data != nullptr) check_element(call, "row", names.slot_counts, list.counts, row, list.width);
    for (int index = 0, count = list.count(row); index < count; ++index) {
      const std::int64_t slot = list.slots.shifted(row * list.row_stride)[index];
      if (slot >= -1 && slot < list.cache.num_slots) continue;
      fail(call, "row ", row, ": ", names.slots, "[", row, ", ", index, "] is ", slot,
           ", expected -1 or one of the cache's ", list.cache.num_slots, " slots");
    }
  }
}

}  // namespace

SparseParams check_sparse_attention(const char* call, const SparseAttentionInputs& inputs,
                                    const SparseAttentionOutputs& outputs) {
  SparseParams params;
  Argument q_nope(call, "q_nope", inputs.q_nope);
  check_queries(q_nope, inputs.q_pe, inputs.keys.ckv, {inputs.keys.format}, params);
  params.lists[0] = check_keys(params.format, q_nope, inputs.q_pe, inputs.keys, kNames);
  params.lists[1] = check_extra(q_nope, inputs, params.format);

  params.scale_log2 = check_scale(call, inputs.sm_scale);
  params.lse_unit = lse_unit(inputs.natural_lse);
  params.batch_invariant = inputs.batch_invariant;
  if (inputs.sink.given()) {
    const Argument sink = q_nope.sibling("sink", inputs.sink).dtype({DType::kFloat32}).shape({q_nope.size(1)}, &q_nope);
    params.sinks = {static_cast<const float*>(inputs.sink.data), 0, sink.stride(0)};
  }

  check_results(q_nope, {outputs.out, outputs.lse}, params);
  if (outputs.max_logits.given()) {
    params.max_logits = check_statistic(q_nope, "max_logits", outputs.max_logits, params.num_rows, params.num_heads);
  }
  return params;
}

void check_values(const char* call, const SparseAttentionInputs& inputs, const SparseParams& params,
                  const Context& context) {
  check_list_values(call, inputs.keys, kNames, params.lists[0], params.num_rows, context);
  check_list_values(call, inputs.extra, kExtraNames, params.lists[1], params.num_rows, context);
}

}  // namespace kvsieve

#include "prepare/row_checks.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <utility>

#include "formats/token_checks.h"

namespace kvsieve {
namespace {

constexpr int kMaxStateTokens = 1 << 16;

KeyPaging check_row_slots(const Argument& rows, const Placement& placement) {
  const Paging& paging = placement.paging;
  if (paging.block_table.given() || paging.indptr.given() || paging.table_rows.given()) {
    fail(rows.call(), "got slots beside block_table, q_indptr or table_rows, expected slots or else a table");
  }
  NearIndices slots =
      near_indices(rows.sibling("slots", placement.slots).indices().shape_or_column({rows.size(0)}, &rows));
  const int count = static_cast<int>(rows.size(0));
  const int line_bytes = std::exchange(slots.step_bytes, 0);
  return {.num_rows = count,
          .num_requests = count,
          .max_length = kMaxPositions,
          .holds_slots = true,
          .q_indptr = {},
          .table = {{line_bytes, slots}, count, 1, {}}};
}

}  // namespace

KeyPaging check_placement(const Argument& rows, const Placement& placement, int page_size) {
  if (placement.slots.given()) return check_row_slots(rows, placement);
  const Paging& paging = placement.paging;
  if (!paging.block_table.given()) fail<TypeError>(rows.call(), "got neither block_table nor slots, expected one");
  const IndexerParams paged = check_page_table(rows, paging);
  if (paged.num_requests > kMaxQueries) {
    rows.sibling("q_indptr", paging.indptr).fail_shape("at most ", kMaxQueries, " requests");
  }
  const auto optional = [&](const char* name, const Tensor& tensor) {
    return tensor.given() ? near_indices(rows.sibling(name, tensor)) : NearIndices{};
  };
  const Argument table = rows.sibling("block_table", paging.block_table);
  return {.num_rows = paged.num_rows,
          .num_requests = paged.num_requests,
          .max_length = static_cast<int>(std::min<std::int64_t>(table.size(1) * page_size, kMaxRowLength)),
          .q_indptr = optional("q_indptr", paging.indptr),
          .table = {{step_bytes(table, 0), near_indices(table, 1)},
                    line_count(paged.table.num_lines),
                    paged.table.width,
                    optional("table_rows", paging.table_rows)}};
}

KeyPaging check_rows(const Argument& rows, const Tensor& q_indptr) {
  KeyPaging batch;
  batch.num_rows = batch.num_requests = static_cast<int>(rows.size(0));
  if (!q_indptr.given()) return batch;
  const Argument indptr = check_indptr(rows, "q_indptr", q_indptr, kMaxQueries);
  batch.num_requests = static_cast<int>(indptr.size(0) - 1);
  batch.q_indptr = near_indices(indptr);
  return batch;
}

IndexerParams check_page_table(const Argument& rows, const Paging& paging) {
  IndexerParams paged;
  paged.num_rows = static_cast<int>(rows.size(0));
  check_paging(rows, paging, paged);
  return paged;
}

NearIndices check_positions(const Argument& rows, const Tensor& positions) {
  return near_indices(rows.sibling("positions", positions).indices().shape_or_column({rows.size(0)}, &rows));
}

RotationParams check_rotation(const Argument& rows, const Tensor& positions, const char* table_name,
                              const Rotation& rotation) {
  constexpr int kPairs = kRopeValues / 2;
  Argument table = rows.sibling(table_name, rotation.table).dtype({DType::kFloat32}).shape({"positions", kPairs, 2});
  if (table.empty()) table.fail_shape("at least one position");
  const bool is_planar =
      table.stride(0, kRopeValues) == kRopeValues && table.stride(1) == 1 && table.stride(2) == kPairs;
  if (!is_planar) table.contiguous_from(0);
  if (table.on_cuda()) table.aligned(kCudaVectorAlignment, 0);
  return {.positions = check_positions(rows, positions),
          .table = static_cast<const float*>(rotation.table.data),
          .num_positions = static_cast<int>(std::min<std::int64_t>(table.size(0), kMaxPositions)),
          .is_planar = is_planar,
          .interleaved = rotation.interleaved,
          .last = rotation.last,
          .hadamard = rotation.hadamard};
}

CompressorParams check_compressor(const Argument& tokens, const Compressor& compressor, PoolShape pooling,
                                  const KeyPaging& batch) {
  if (batch.holds_slots) fail(tokens.call(), "got slots and a compressor, expected block_table");
  Argument state = tokens.sibling("state", compressor.state);
  state.dtype({tokens.tensor().dtype}).shape({"lines", "tokens", pooling.token_values()});
  const std::int64_t count = state.size(1);
  if (count < pooling.pooled_tokens() || count > kMaxStateTokens ||
      (pooling.overlaps && !std::has_single_bit(static_cast<unsigned>(count)))) {
    state.fail_shape("a number of tokens ", pooling.overlaps ? "that is a power of two " : "", "from ",
                     pooling.pooled_tokens(), " to ", kMaxStateTokens);
  }
  state.contiguous_from(1).disjoint("lines", count * pooling.token_values());

  NearIndices lines = batch.table.table_rows;
  if (compressor.state_rows.given()) {
    lines = near_indices(tokens.sibling("state_rows", compressor.state_rows).indices().shape({batch.num_requests}));
  } else if (!lines.is_given() && state.size(0) < batch.num_requests) {
    state.fail_shape("a line for each of the ", batch.num_requests, " requests, or else state_rows");
  }
  NearIndices prefix_lens;
  if (compressor.prefix_lens.given()) {
    prefix_lens =
        near_indices(tokens.sibling("prefix_lens", compressor.prefix_lens).indices().shape({batch.num_requests}));
  }
  const float* position_bias = nullptr;
  if (compressor.position_bias.given()) {
    position_bias = check_parameter(tokens.sibling("position_bias", compressor.position_bias),
                                    {pooling.ratio, pooling.gates_offset()});
  }
  // The note is in the part of the last token that the short ring would have.
  const std::int64_t note_offset = (count - 1) * pooling.token_values() + (pooling.overlaps ? pooling.width : 0);
  return {.position_bias = position_bias,
          .state = static_cast<char*>(compressor.state.data),
          .state_line_bytes = step_bytes(state, 0),
          .num_state_lines = line_count(state.size(0)),
          .state_tokens = static_cast<int>(count),
          .short_ring_tokens = static_cast<int>(count) - (pooling.overlaps ? pooling.ratio : 1),
          .note_offset_bytes = static_cast<int>(note_offset) * state.element_bytes(),
          .state_rows = lines,
          .prefix_lens = prefix_lens,
          .pooling = pooling};
}

int check_tokens_per_key(const char* call, std::int64_t tokens_per_key) {
  if (tokens_per_key > kMaxTokensPerKey || tokens_per_key < 1 ||
      !std::has_single_bit(static_cast<unsigned>(tokens_per_key))) {
    fail(call, "tokens_per_key is ", tokens_per_key, ", expected a power of two from 1 to ", kMaxTokensPerKey);
  }
  return std::countr_zero(static_cast<unsigned>(tokens_per_key));
}

const float* check_parameter(Argument parameter, std::initializer_list<Size> shape) {
  parameter.dtype({DType::kFloat32}).shape(shape).contiguous_from(0);
  return static_cast<const float*>(parameter.tensor().data);
}

float check_finite(const char* call, const char* name, double value) {
  if (!std::isfinite(static_cast<float>(value))) fail(call, name, " is ", value, ", expected a finite float32");
  return static_cast<float>(value);
}

float check_eps(const char* call, double eps, const char* name) {
  const float value = check_finite(call, name, eps);
  if (value <= 0) fail(call, name, " is ", eps, ", expected a positive float32");
  return value;
}

int count_heads(const Argument& values) {
  if (values.size(1) < 1 || values.size(1) > kMaxHeads) values.fail_shape("1 to ", kMaxHeads, " heads");
  if (values.size(0) > kMaxQueries / values.size(1)) values.fail_shape("at most ", kMaxQueries, " rows times heads");
  return static_cast<int>(values.size(0) * values.size(1));
}

HeadValues head_values(const Argument& values) {
  const int bytes = values.element_bytes();
  return {static_cast<const char*>(values.tensor().data), values.tensor().dtype, values.stride(0) * bytes,
          values.stride(1) * bytes};
}

HeadValues check_head_vectors(Argument& values) {
  values.contiguous_from(2);
  if (values.on_cuda()) values.aligned(kCudaVectorAlignment, 2);
  return head_values(values);
}

int line_count(std::int64_t lines) { return static_cast<int>(std::min<std::int64_t>(lines, kMaxRows)); }

int step_bytes(const Argument& argument, int dim) {
  constexpr int kMost = std::numeric_limits<int>::max();
  if (std::abs(argument.stride(dim)) > kMost / argument.element_bytes()) {
    fail(argument.call(), argument.name(), " has a stride of ", argument.stride(dim), " in dimension ", dim,
         ", expected less than 2 GiB");
  }
  return static_cast<int>(argument.stride(dim) * argument.element_bytes());
}

NearIndices near_indices(const Argument& indices, int dim) {
  const Tensor& tensor = indices.tensor();
  return {static_cast<const char*>(tensor.data), step_bytes(indices, dim), tensor.dtype == DType::kInt64 ? 1 : 0};
}

}  // namespace kvsieve

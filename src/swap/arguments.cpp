#include "swap/arguments.h"

#include <algorithm>

#include "base/checks.h"
#include "base/overlap.h"
#include "swap/cache_pair.h"

namespace kvsieve {
namespace {

int last_dim(const Argument& argument) { return argument.tensor().rank - 1; }

template <class T>
Lines<T> lines_of(const Argument& argument) {
  const int dim = last_dim(argument);
  return {static_cast<T*>(argument.tensor().data), dim > 0 ? argument.stride(0, argument.size(dim)) : 0};
}

IndexLines index_lines_of(const Argument& argument) {
  const int dim = last_dim(argument);
  return {argument.index_array(dim), dim > 0 ? argument.stride(0) : 0};
}

Grid grid_of(const Argument& argument, std::int64_t rows, std::int64_t width) {
  if (rows > 0 && width > kMaxSlots / rows) argument.fail_shape("at most ", kMaxSlots, " elements");
  return {static_cast<int>(rows * width), static_cast<int>(rows * width > 0 ? width : 1)};
}

Grid check_slot_list(Argument& slots) {
  const int rank = slots.indices().tensor().rank;
  if (rank < 1 || rank > 3 || (rank == 3 && slots.size(1) != 1)) slots.fail_shape("[n], [rows, k] or [rows, 1, k]");
  return grid_of(slots, rank > 1 ? slots.size(0) : 1, slots.size(rank - 1));
}

// `slots` has passed check_slot_list.
void check_same_shape(Argument& other, const Argument& slots) {
  if (last_dim(slots) == 0) {
    other.shape({slots.size(0)}, &slots);
  } else if (last_dim(slots) == 1) {
    other.shape({slots.size(0), slots.size(1)}, &slots);
  } else {
    other.shape({slots.size(0), 1, slots.size(2)}, &slots);
  }
}

Lines<std::int32_t> check_written_rows(Argument& out) {
  out.contiguous_from(last_dim(out));
  if (last_dim(out) > 0) out.disjoint("rows", out.size(last_dim(out)));
  return lines_of<std::int32_t>(out);
}

// Both may have a first dimension of layers if `with_layers`.
StateParams check_state(Argument& held, Argument& order, bool with_layers) {
  held.dtype({DType::kInt32});
  order.dtype({DType::kInt16});
  if (with_layers) {
    order.shape({"layers", "lines", "buffer_size"});
    held.shape({order.size(0), order.size(1), "entries"}, &order);
  } else {
    order.shape({"lines", "buffer_size"});
    held.shape({order.size(0), "entries"}, &order);
  }
  const int dim = last_dim(order);
  const std::int64_t size = order.size(dim);
  if (size < 1 || size > kMaxBufferSize) order.fail_shape("a buffer size of 1 to ", kMaxBufferSize);
  if (held.size(dim) < size) held.fail_shape("at least the ", size, " entries of ", order.name(), " in a line");
  for (Argument* part : {&held, &order}) {
    part->contiguous_from(dim);
    with_layers ? part->disjoint_grid(size) : part->disjoint("lines", size);
  }
  return {.held = {static_cast<std::int32_t*>(held.tensor().data), held.stride(dim - 1)},
          .order = {static_cast<std::int16_t*>(order.tensor().data), order.stride(dim - 1)},
          .num_lines = order.count(dim - 1, kMaxRows, "lines"),
          .buffer_size = static_cast<int>(size)};
}

void check_rows(Argument& positions, const Argument& order, const SwapInputs& inputs, PlanParams& plan) {
  const int rows = positions.shape_or_head({"rows", "k"}).count(0, kMaxSwapRows, "rows");
  const std::int64_t k = positions.size(last_dim(positions));
  if (k < 1 || k > kMaxK) positions.fail_shape("1 to ", kMaxK, " picks in a row");
  if (k > plan.state.buffer_size) {
    positions.fail_shape("no more picks in a row than the ", plan.state.buffer_size, " entries of ", order.name());
  }
  plan.num_rows = rows;
  plan.k = static_cast<int>(k);
  plan.positions = index_lines_of(positions);

  plan.seq_lens = positions.sibling_indices("seq_lens", inputs.seq_lens, rows);
  plan.host_table.table_rows = positions.optional_indices("table_rows", inputs.table_rows, rows);
  if (!inputs.table_rows.given() && rows > plan.state.num_lines) {
    order.fail_shape("a line for each of the ", rows, " rows of positions, or table_rows");
  }
  if (inputs.num_rows.given()) {
    Argument count = positions.sibling("num_rows", inputs.num_rows).indices();
    if (inputs.num_rows.rank > 0) count.shape({1});
    plan.num_real_rows = {inputs.num_rows.data, 1, inputs.num_rows.dtype == DType::kInt64};
  }
}

void check_tables(const Argument& order, const SwapInputs& inputs, const CachePair& caches, PlanParams& plan) {
  const std::int64_t lines = plan.state.num_lines;
  const Argument table = order.sibling("host_table", inputs.host_table).indices().shape({lines, "pages"}, &order);
  const int width = static_cast<int>(std::min<std::int64_t>(table.size(1), kMaxRowLength));
  plan.host_table = {index_lines_of(table), lines, width, plan.host_table.table_rows};
  plan.page_size = check_range(kSwapIn, "page_size", inputs.page_size.value_or(caches.from.page_size), 1, kMaxSlots);
  plan.num_host_slots = caches.from.num_slots;

  Argument slots = order.sibling("buffer_slots", inputs.buffer_slots).dtype({DType::kInt32});
  if (slots.shape({lines, "entries"}, &order).size(1) <= plan.state.buffer_size) {
    slots.fail_shape("at least ", plan.state.buffer_size + 1, " slots in a line: one for each entry of ", order.name(),
                     " and one for the newest token");
  }
  plan.buffer_slots = lines_of<const std::int32_t>(slots.contiguous_from(1));
  plan.num_slots = caches.to.num_slots;
}

}  // namespace

SwapParams check_swap_in(const Tensor& cache, const SwapInputs& inputs, const SwapState& state,
                         const SwapOutputs& outputs) {
  const Argument pool(kSwapIn, "cache", cache);
  const CachePair caches =
      check_cache_pair(pool, {kSwapIn, "host_cache", inputs.host_cache}, inputs.format, cache.device);

  PlanParams plan;
  plan.caches = caches;
  Argument positions = pool.sibling("positions", inputs.positions).indices();
  Argument held = pool.sibling("state.held", state.held);
  Argument order = pool.sibling("state.order", state.order);
  plan.state = check_state(held, order, false);
  check_rows(positions, order, inputs, plan);
  check_tables(order, inputs, caches, plan);

  const auto output = [&](const char* name, const Tensor& tensor) {
    return pool.sibling(name, tensor).dtype({DType::kInt32}).shape({plan.num_rows, plan.k}, &positions);
  };
  Argument out = output("out", outputs.slots);
  Argument sources = output("out_sources", outputs.sources);
  plan.out = check_written_rows(out);
  plan.sources = check_written_rows(sources);
  check_apart(kSwapIn,
              {{"out", outputs.slots},
               {"out_sources", outputs.sources},
               {"cache", cache},
               {"state.held", state.held},
               {"state.order", state.order}},
              {{"host_cache", inputs.host_cache},
               {"positions", inputs.positions},
               {"seq_lens", inputs.seq_lens},
               {"host_table", inputs.host_table},
               {"buffer_slots", inputs.buffer_slots},
               {"table_rows", inputs.table_rows},
               {"num_rows", inputs.num_rows}});
  return {plan, {caches, grid_of(out, plan.num_rows, plan.k), index_lines_of(out), index_lines_of(sources)}};
}

ResetParams check_reset(const SwapState& state, const Tensor& table_rows, std::int64_t resident) {
  Argument order(kResetSwapState, "state.order", state.order);
  Argument held = order.sibling("state.held", state.held);
  const bool with_layers = state.order.rank == 3;
  ResetParams params;
  params.state = check_state(held, order, with_layers);
  if (with_layers) {
    params.held_layer_stride = held.stride(0);
    params.order_layer_stride = order.stride(0);
  }

  const std::int64_t layers = with_layers ? order.size(0) : 1;
  if (table_rows.given()) {
    const Argument lines = order.sibling("table_rows", table_rows).indices().shape_or_column({"n"});
    params.table_rows = lines.index_array();
    params.grid = grid_of(lines, layers, lines.size(0));
  } else {
    params.grid = grid_of(order, layers, params.state.num_lines);
  }
  params.resident = check_range(kResetSwapState, "resident", resident, 0, params.state.buffer_size);
  check_apart(kResetSwapState, {{"state.held", state.held}, {"state.order", state.order}},
              {{"table_rows", table_rows}});
  return params;
}

CopyParams check_copy(const Tensor& cache, const Tensor& source, const Tensor& slots, const Tensor& source_slots,
                      std::optional<MlaCacheFormat> format) {
  Argument to(kCopyMlaTokens, "slots", slots);
  const Grid grid = check_slot_list(to);
  Argument from = to.sibling("source_slots", source_slots).indices();
  check_same_shape(from, to);
  const CachePair caches =
      check_cache_pair({kCopyMlaTokens, "cache", cache}, {kCopyMlaTokens, "source", source}, format, slots.device);
  // The two caches may be one, since the slots say what is read and what is written.
  check_apart(kCopyMlaTokens, {{"cache", cache}}, {{"slots", slots}, {"source_slots", source_slots}});
  return {caches, grid, index_lines_of(to), index_lines_of(from)};
}

RemapParams check_remap(const Tensor& slots, const Tensor& mapping, const Tensor& out) {
  Argument logical(kRemapSlots, "slots", slots);
  const Grid grid = check_slot_list(logical);
  const Argument table = logical.sibling("mapping", mapping).indices().shape({"slots"});

  Argument result = logical.sibling("out", out).dtype({DType::kInt32});
  check_same_shape(result, logical);
  const Lines<std::int32_t> rows = check_written_rows(result);
  const bool is_in_place = out.data == slots.data && slots.dtype == DType::kInt32 &&
                           result.stride(0) == logical.stride(0) && logical.stride(last_dim(logical), 1) == 1;
  check_apart(kRemapSlots, {{"out", out}}, {{"slots", is_in_place ? Tensor{} : slots}, {"mapping", mapping}});
  return {grid, index_lines_of(logical), table.index_array(), table.count(0, kMaxSlots, "slots"), rows};
}

}  // namespace kvsieve

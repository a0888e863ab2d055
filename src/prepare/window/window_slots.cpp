// window_slots: checks the arguments, then runs on the CPU or hands them to the GPU.
#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/quantise_cpu.h"
#include "kvsieve/prepare.h"
#include "prepare/row_checks.h"
#include "prepare/window/window.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "window_slots";

Paging paging_of(const WindowInputs& inputs) {
  return {"q_indptr", inputs.q_indptr, inputs.block_table, inputs.table_rows};
}

WindowParams check_arguments(const Tensor& positions, const WindowInputs& inputs, const WindowOutputs& out) {
  const Argument rows = Argument(kCall, "positions", positions).indices().shape_or_column({"rows"});
  const int num_rows = rows.count(0, kMaxQueries, "rows");
  const int page_size = check_range(kCall, "page_size", inputs.page_size, 1, kMaxRowLength);
  const WindowParams params{.positions = near_indices(rows),
                            .batch = check_placement(rows, {paging_of(inputs), Tensor{}}, page_size),
                            .window = check_range(kCall, "window", inputs.window, 1, kMaxK),
                            .key_shift = check_tokens_per_key(kCall, inputs.tokens_per_key),
                            .page_size = page_size,
                            .num_pages = kMaxSlots / page_size,
                            .slots = static_cast<std::int32_t*>(out.slots.data),
                            .counts = static_cast<std::int32_t*>(out.counts.data)};
  rows.sibling("out", out.slots).dtype({DType::kInt32}).shape({num_rows, params.window}).contiguous_from(0);
  if (out.counts.given())
    rows.sibling("out_counts", out.counts).dtype({DType::kInt32}).shape({num_rows}, &rows).contiguous_from(0);
  check_apart(kCall, {{"out", out.slots}, {"out_counts", out.counts}},
              {{"positions", positions},
               {"block_table", inputs.block_table},
               {"q_indptr", inputs.q_indptr},
               {"table_rows", inputs.table_rows}});
  return params;
}

RowWindow window_on_host(const WindowParams& params, int row) {
  return {params, row, [&](int own) { return request_of(params.batch, own); }};
}

// Only the pages in a window count, since engines free those before it.
void check_values(const Tensor& positions, const WindowInputs& inputs, WindowParams params, const Context& context) {
  HostMirror host(context);
  IndexerParams paged = check_page_table(Argument(kCall, "positions", positions), paging_of(inputs));
  mirror_paging(kCall, paging_of(inputs), host, paged);
  params.positions.data = static_cast<const char*>(host.data(positions));
  params.batch.q_indptr.data = static_cast<const char*>(paged.q_indptr.data);
  params.batch.table.first.data = static_cast<const char*>(paged.table.first.data);
  params.batch.table.table_rows.data = static_cast<const char*>(paged.table.table_rows.data);
  const RowRange live = paged.live_rows();
  for (int row = live.begin; row < live.end; ++row) {
    if (params.positions.array()[row] >= 0 && paged.table.find_line(paged.request(row)) < 0) {
      fail(kCall, "row ", row, ": its entry of table_rows is outside block_table, expected one of its lines");
    }
    const RowWindow window = window_on_host(params, row);
    window.fault().raise(kCall);
    for (int column = 0; column < window.count(); ++column) {
      if (window.slot(column) >= 0) continue;
      fail(kCall, "row ", row, ": key ", window.key(column), " has a bad page id in block_table, expected 0 to ",
           params.num_pages - 1);
    }
  }
}

}  // namespace

void window_slots(const Tensor& positions, const WindowInputs& inputs, const WindowOutputs& out,
                  const Context& context) {
  const WindowParams params = check_arguments(positions, inputs, out);
  const Backend backend = choose_backend(kCall, positions.device);
  const CallScope scope(kCall, positions.device, context);
  const int num_rows = params.batch.num_rows;
  if (num_rows == 0) return;
  if (should_check_values(kCall, positions.device, context)) check_values(positions, inputs, params, context);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::window_slots(params, context);
  }
  for (int row = 0; row < num_rows; ++row) window_on_host(params, row).fault().raise(kCall);
  cpu::store_in_parallel(num_rows, context, [&](int row) { window_on_host(params, row).write(0, 1); });
}

}  // namespace kvsieve

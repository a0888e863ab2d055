#include "prepare/check_values.h"

#include <unordered_map>

#include "base/checks.h"
#include "cuda/value_checks.h"
#include "paging/checks.h"

namespace kvsieve {
namespace {

// A request's rows are all padding, or follow one another.
void check_consecutive(const char* call, const IndexArray& positions, RowRange rows) {
  const std::int64_t step = positions[rows.begin] < 0 ? 0 : 1;
  for (int row = rows.begin + 1; row < rows.end; ++row) {
    if (positions[row] == positions[row - 1] + step) continue;
    fail(call, "row ", row, ": positions[", row, "] is ", positions[row], ", expected ", positions[row - 1] + step,
         " to follow the request's row before");
  }
}

// Hands out the lines of the compressor's state.
class StateLines {
 public:
  StateLines(const char* call, IndexArray lines, int count) : call_(call), lines_(lines), count_(count) {}

  void claim(int request, int row) {
    const std::int64_t line = line_of(lines_, request);
    if (line < 0 || line >= count_) {
      fail(call_, "row ", row, ": request ", request, " has line ", line, " of state, expected one of its ", count_,
           " lines");
    }
    if (const auto [owner, is_new] = owners_.emplace(line, request); !is_new) {
      fail(call_, "row ", row, ": requests ", owner->second, " and ", request, " both have line ", line,
           " of state, expected a line for each; rows of one request need q_indptr");
    }
  }

 private:
  const char* call_;
  IndexArray lines_;
  int count_;
  std::unordered_map<std::int64_t, int> owners_;
};

void check_table_values(const char* call, const StoredRows& stored, const IndexArray& positions, HostMirror& host) {
  IndexerParams batch = check_page_table(stored.rows, stored.placement.paging);
  batch.cache.num_pages = stored.num_pages;
  mirror_paging(call, stored.placement.paging, host, batch);
  const Compressor* const compressor = stored.compressor;
  const bool compresses = compressor != nullptr;
  IndexArray lines = batch.table.table_rows;
  if (compresses && compressor->state_rows.given()) {
    lines = Argument(call, "state_rows", compressor->state_rows).index_array();
    lines.data = host.data(compressor->state_rows);
  }
  StateLines state_lines(call, lines, compresses ? line_count(compressor->state.shape[0]) : 0);

  for (int request = 0; request < batch.num_requests; ++request) {
    const RowRange rows{batch.q_indptr.raw_or(true, request, request).low,
                        batch.q_indptr.raw_or(true, request + 1, request + 1).low};
    if (rows.begin == rows.end) continue;
    if (compresses) check_consecutive(call, positions, rows);
    int furthest = rows.begin;
    for (int row = rows.begin; row < rows.end; ++row) furthest = positions[row] > positions[furthest] ? row : furthest;
    if (positions[furthest] < 0) continue;
    if (compresses) state_lines.claim(request, rows.begin);

    const int length = static_cast<int>(positions[furthest] + 1) / stored.tokens_per_key;
    if (length > stored.batch.max_length) {
      fail(call, "row ", furthest, ": positions[", furthest, "] is ", positions[furthest], ", which needs ", length,
           " keys, expected at most the ", stored.batch.max_length, " that a line of block_table holds");
    }
    check_pages(call, batch, request, static_cast<int>(ceil_div<std::int64_t>(length, stored.page_size)), "row",
                furthest);
  }
}

}  // namespace

void check_values(const char* call, const Tensor& positions, const RotationParams& rotation, const StoredRows* stored,
                  const Context& context) {
  HostMirror host(context);
  IndexArray values = rotation.positions.array();
  values.data = host.data(positions);
  for (std::int64_t row = 0; row < positions.shape[0]; ++row) {
    if (values[row] >= -1 && values[row] < rotation.num_positions) continue;
    fail(call, "row ", row, ": positions[", row, "] is ", values[row], ", expected -1 or one of the RoPE table's ",
         rotation.num_positions, " positions");
  }
  if (stored == nullptr) return;
  if (!stored->batch.holds_slots) return check_table_values(call, *stored, values, host);
  check_slots(call, stored->placement.slots, stored->num_pages * stored->page_size, context);
}

}  // namespace kvsieve

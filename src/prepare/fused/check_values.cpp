// KVSIEVE_CHECK=1 for the preparation calls.
#include <unordered_map>

#include "common/checks.h"
#include "common/value_checks.h"
#include "indexer/paging_checks.h"
#include "prepare/fused/arguments.h"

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
    const std::int64_t line = lines_.data != nullptr ? lines_[request] : request;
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

void check_key_values(const char* call, const KeyInputs& inputs, const PrepareKeyParams& keys,
                      const IndexArray& positions, HostMirror& host) {
  IndexerParams batch = check_key_paging(Argument(call, "keys", inputs.keys), inputs, keys.cache);
  mirror_paging(call, paging_of(inputs), host, batch);
  IndexArray lines = keys.compressor.state_rows.array();
  const bool has_state_rows = inputs.compressor && inputs.compressor->state_rows.given();
  lines.data = has_state_rows ? host.data(inputs.compressor->state_rows) : batch.table_rows.data;
  StateLines state_lines(call, lines, keys.compressor.num_state_lines);

  for (int request = 0; request < batch.num_requests; ++request) {
    const RowRange rows{batch.q_indptr.raw_or(true, request, request).low,
                        batch.q_indptr.raw_or(true, request + 1, request + 1).low};
    if (rows.begin == rows.end) continue;
    if (keys.compresses()) check_consecutive(call, positions, rows);
    int furthest = rows.begin;
    for (int row = rows.begin; row < rows.end; ++row) furthest = positions[row] > positions[furthest] ? row : furthest;
    if (positions[furthest] < 0) continue;
    if (keys.compresses()) state_lines.claim(request, rows.begin);

    const int length = static_cast<int>(positions[furthest] + 1) / (keys.compresses() ? kCompressionRatio : 1);
    if (length > batch.max_length) {
      fail(call, "row ", furthest, ": positions[", furthest, "] is ", positions[furthest], ", which needs ", length,
           " keys, expected at most the ", batch.max_length, " that a line of block_table holds");
    }
    check_pages(call, batch, request, length, "row", furthest);
  }
}

}  // namespace

void check_values(const PrepareCall& call, const PrepareParams& params, const Context& context) {
  HostMirror host(context);
  IndexArray positions = params.rotation.positions.array();
  positions.data = host.data(call.positions);
  for (std::int64_t row = 0; row < call.positions.shape[0]; ++row) {
    if (positions[row] >= -1 && positions[row] < params.rotation.num_positions) continue;
    fail(call.name, "row ", row, ": positions[", row, "] is ", positions[row],
         ", expected -1 or one of the RoPE table's ", params.rotation.num_positions, " positions");
  }
  if (call.keys != nullptr) check_key_values(call.name, *call.keys, params.keys, positions, host);
}

}  // namespace kvsieve

// Requests that share leading pages, so that index_topk can read those once for several.
#pragma once

#include <cstdint>

#include "kvsieve/context.h"
#include "kvsieve/tensor.h"

namespace kvsieve {

// All on one device. Lengths, tables and indices are int32 or int64.
struct PrefixInputs {
  Tensor seq_lens{};     // [requests]: each one's keys
  Tensor block_table{};  // as in IndexerInputs
  std::int64_t page_size = 64;
  Tensor table_rows{};  // optional, as in IndexerInputs
};

// Writes IndexerInputs::prefix_groups to `out`, int32 [requests, 2]. Each run of kPrefixWindow requests is put in an
// order in which those that share long prefixes are neighbours. Entry i is a request, and the number of leading keys
// that it shares with the request of entry i - 1, or 0 at the start of a run. It needs no workspace.
void find_prefix_groups(const PrefixInputs& inputs, const Tensor& out, const Context& context = {});

}  // namespace kvsieve

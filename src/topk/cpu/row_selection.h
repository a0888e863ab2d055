// Selection within one row of given scores, on one thread.
#pragma once

#include "select/cpu_selector.h"
#include "topk/cpu/scan.h"
#include "topk/params.h"

namespace kvsieve::cpu {

// The best k of a row's seen positions from `begin` to `end`, never NaN or -inf.
Picks select_in_row(const Scan& scan, const SelectionParams& params, int row, int begin, int end);

}  // namespace kvsieve::cpu

// Turns the arguments of topk and the MiniMax calls into SelectionParams, or throws.
#pragma once

#include <cstdint>

#include "kvsieve/topk.h"
#include "topk/params.h"

namespace kvsieve {

SelectionParams check_selection(const char* call, const SelectionInputs& inputs, std::int64_t k,
                                const SelectionOutputs& outputs);

SelectionParams check_minimax(const char* call, const MinimaxInputs& inputs, std::int64_t topk, const Tensor& out);

SelectionParams check_minimax(const char* call, const MinimaxInputs& inputs, const MinimaxPaging& paging,
                              std::int64_t topk, const MinimaxPageOutputs& outputs);

// For KVSIEVE_CHECK=1: each throws for the first value that a back end would clamp or skip.
void check_values(const char* call, const SelectionInputs& inputs, SelectionParams params, const Context& context);

// `paging` is left empty by the call that has none.
void check_values(const char* call, const MinimaxInputs& inputs, const MinimaxPaging& paging, SelectionParams params,
                  const Context& context);

}  // namespace kvsieve

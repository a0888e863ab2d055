// Turns the arguments of mla_attention and merge_states into their params, or throws.
#pragma once

#include "attention/params.h"
#include "kvsieve/attention.h"

namespace kvsieve {

AttentionParams check_attention(const char* call, const AttentionInputs& inputs, const AttentionOutputs& outputs);

MergeParams check_merge(const char* call, const MergeInputs& inputs, const AttentionOutputs& outputs);

// For KVSIEVE_CHECK=1: throws for the first value that a back end would clamp or skip.
void check_values(const char* call, const AttentionInputs& inputs, AttentionParams params, const Context& context);

}  // namespace kvsieve

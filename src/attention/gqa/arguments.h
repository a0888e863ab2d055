// The checks of grouped-query attention's arguments.
#pragma once

#include "attention/gqa/params.h"
#include "kvsieve/gqa.h"

namespace kvsieve {

// All but the picks.
GqaParams check_gqa(const char* call, const GqaInputs& inputs, const AttentionOutputs& outputs);

void check_picks(const char* call, const GqaInputs& inputs, const PickedSlots& picks, GqaParams& params);
void check_picks(const char* call, const GqaInputs& inputs, const PickedBlocks& picks, GqaParams& params);

// For KVSIEVE_CHECK=1.
void check_values(const char* call, const PickedSlots& picks, GqaParams params, const Context& context);
void check_values(const char* call, const PickedBlocks& picks, GqaParams params, const Context& context);

}  // namespace kvsieve

// The checks that the calls which store attention's tokens share.
#pragma once

#include "base/checks.h"
#include "kvsieve/prepare.h"
#include "prepare/mla/params.h"

namespace kvsieve {

// Fills in the norm, the cache, the rows' places and the rotation. `rows` is an argument with a line for each row.
void check_token_store(const Argument& rows, const Tensor& positions, const MlaInputs& inputs, TokenParams& params);

// KVSIEVE_CHECK=1 for the same.
void check_store_values(const Argument& rows, const Tensor& positions, const MlaInputs& inputs,
                        const TokenParams& params, const Context& context, const Compressor* compressor = nullptr,
                        int tokens_per_key = 1);

}  // namespace kvsieve

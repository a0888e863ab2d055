// Turns the indexer's public arguments into its back ends' parameters, or throws.
#pragma once

#include <cstdint>

#include "base/overlap.h"
#include "indexer/params.h"
#include "kvsieve/context.h"
#include "kvsieve/indexer.h"

namespace kvsieve {

IndexerParams check_inputs(const char* call, const IndexerInputs& inputs, const char* lengths_name = "seq_lens");
IndexerParams check_inputs(const char* call, const FlatIndexerInputs& inputs);

// The rest follow check_inputs.
TopkParams check_topk_outputs(const char* call, const IndexerInputs& inputs, int k, const TopkOutputs& outputs);
TopkParams check_topk_outputs(const char* call, const FlatIndexerInputs& inputs, int k, const FlatTopkOutputs& outputs);

PrefixOrder check_prefix_order(const char* call, const IndexerInputs& inputs, std::int64_t num_requests);
TopkOptions check_options(const char* call, const IndexerInputs& inputs, int k, const TopkOutputs& outputs,
                          int num_requests);
KeptEnds check_keep(const char* call, Keep keep, int k);

// For the other calls on IndexerInputs.
void refuse_topk_options(const char* call, const IndexerInputs& inputs);

// Parts of check_options, which routes need too. The first returns the size's logarithm.
int check_candidate_shift(const char* call, std::int64_t size);
void check_one_use(const char* call, CandidateBlocks given, CandidateBlocks wanted);

// Also clamps the lengths in `params` to the output's width.
ScoresParams check_scores_output(const char* call, const IndexerInputs& inputs, const Tensor& out, bool clean,
                                 IndexerParams& params);
ScoresParams check_scores_output(const char* call, const FlatIndexerInputs& inputs, const Tensor& out, bool clean,
                                 IndexerParams& params);

// Throws for the first value that the back ends would clamp or skip. Waits for the stream.
void check_values(const char* call, const IndexerInputs& inputs, IndexerParams params, const Context& context);
void check_values(const char* call, const FlatIndexerInputs& inputs, IndexerParams params, const Context& context);

// KVSIEVE_CHECK=1, after the picks are written.
void check_rows_picked(const char* call, const IndexerInputs& inputs, const Tensor& out, IndexerParams params,
                       const Context& context);
void check_rows_picked(const char* call, const FlatIndexerInputs& inputs, const Tensor& out, IndexerParams params,
                       const Context& context);

// Throws if what the call writes overlaps itself or an input.
void check_apart_from_inputs(const char* call, const IndexerInputs& inputs, std::initializer_list<NamedTensor> written,
                             const char* lengths_name = "seq_lens");
void check_apart_from_inputs(const char* call, const FlatIndexerInputs& inputs,
                             std::initializer_list<NamedTensor> written);

}  // namespace kvsieve

// What attention's kernels take, and the functions that launch them. Each is in a file of its own, so that they compile
// in parallel.
#pragma once

#include "attention/gpu/scratch.h"
#include "attention/params.h"
#include "attention/route.h"
#include "attention/sparse_params.h"
#include "cuda/runtime.h"

namespace kvsieve::gpu {

struct AttentionLaunch : AttentionParams {
  AttentionScratch scratch;
  int max_items = 0;  // only a falling q_indptr makes more, and those are dropped
};

// Every row has as many items: its heads in tiles, times the pieces.
struct SparseLaunch : SparseParams {
  AttentionScratch scratch;
  int num_items = 0;
  Divisor query_tiles;
  Divisor pieces;
  Votes votes;
};

// A second way for few heads: an item is a group of rows against a piece of their union. In its tile each row has whole
// octets.
struct UnionLaunch : SparseLaunch {
  Unions unions;
  int group_rows = 0;
  Divisor padded_heads;
};

// A second way for many heads: the keys are packed tokens that were unpacked beforehand.
struct UnpackedLaunch : SparseLaunch {
  UnpackedTokens unpacked;
};

struct MergeLaunch : QueryParams {
  AttentionScratch scratch;
  Divisor pieces = 1;  // of every query, whose partials then fill the scratch memory in order; or 1 if they vary
};

// Launch is AttentionLaunch or SparseLaunch, and for tiles of 64 queries also UnionLaunch or, in the wide kernel,
// UnpackedLaunch.
template <AttentionKernel kWhich, class Launch>
void launch_narrow(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream);
template <class Launch>
void launch_wide(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream);
template <>
void launch_wide(const DeviceFacts& device, const UnpackedLaunch& params, const AttentionStep& step, void* stream);
void launch_clustered(const DeviceFacts& device, const SparseLaunch& params, const AttentionStep& step, void* stream);
void launch_sliced(const DeviceFacts& device, const SparseLaunch& params, const AttentionStep& step, void* stream);
template <class Launch>
void launch_portable(const DeviceFacts& device, const Launch& params, const AttentionStep& step, void* stream);

// These two cast the votes.
void unpack_tokens(const DeviceFacts& device, const UnpackedLaunch& params, const UnpackingStep& step, void* stream);
void sample_unions(const DeviceFacts& device, const UnionLaunch& params, const UnionStep& step, void* stream);

void make_unions(const DeviceFacts& device, const UnionLaunch& params, const UnionStep& step, void* stream);

// Joins the pieces of split rows.
void merge_partials(const DeviceFacts& device, const MergeLaunch& params, int blocks, void* stream);

}  // namespace kvsieve::gpu

// Scores keys with mma.sync, on sm_80 and later: for one row at a time, and for a group that shares them.
// Operands is ScaledOperands or UnscaledOperands.
#pragma once

#include <cstddef>

#include "cuda/device.h"
#include "cuda/team.cuh"
#include "indexer/decode/schedule.cuh"
#include "indexer/gpu/query.cuh"
#include "indexer/grouped/schedule.cuh"
#include "indexer/portable/operands.cuh"

namespace kvsieve::portable {

inline constexpr std::size_t kSharedBytesLimit = 99 * 1024;  // that of sm_86, sm_89 and sm_120

template <class Operands>
class Scorer {
 public:
  static constexpr Backend kBackend = Backend::kPortable;
  static constexpr int kThreads = Team::kThreads;
  static constexpr std::size_t kMaxSharedBytes = 147 * 1024;  // a longer list is cut down less often
  static constexpr std::size_t kLeastSharedBytes = kSharedBytesLimit;

  using Params = typename Operands::Options;
  using Octet = typename Operands::Octet;
  static Params make_params(const IndexerParams& params) { return Operands::options(params); }

  struct Storage {
    Octet query[gpu::kMaxPaddedHeads / 8];
  };

  __device__ Scorer(Storage& storage, const PagedParams& params, const Params& options)
      : storage_(storage), params_(params), options_(options) {}

  __device__ void init() {}

  __device__ void start_row(int row) {
    Operands::load(params_, [&](int) { return row; }, 1, storage_.query);
    Team::sync();  // the query is written
  }

  template <class Take>
  __device__ void score(const gpu::RowSpan& span, int begin_tile, int end_tile, Take take) const {
    Operands::template for_each_key<true>(params_.cache, options_, params_.table_line(span.row), begin_tile, end_tile,
                                          span.end_position(), [&](int position, int slot, const auto& keys) {
                                            take(position, slot, keys.score(params_, storage_.query, span.row, slot));
                                          });
  }

 private:
  Storage& storage_;
  const PagedParams& params_;
  const Params& options_;
};

// The rows share the loading and widening of each key.
template <class Operands>
class GroupScorer {
 public:
  static constexpr std::size_t kMaxSharedBytes = kSharedBytesLimit;
  static constexpr std::size_t kSpareBytes = 83 * 1024;

  using Params = typename Operands::Options;
  using Octet = typename Operands::Octet;

  static gpu::GroupCosts costs(const IndexerParams& params) {
    gpu::GroupCosts costs{.max_rows = lesser(kMaxOctets / octets_of(params), gpu::kUsualGroupRows)};
    for (int rows = 1; rows <= costs.max_rows; ++rows) costs.four_tiles[rows - 1] = 4 * (1 + 3 * rows);
    return costs;
  }

  struct Storage {
    alignas(Octet) std::byte queries[kSpareBytes];
  };

  __device__ GroupScorer(Storage& storage, const IndexerParams& params, const Params& options)
      : queries_(reinterpret_cast<Octet*>(storage.queries)), params_(params), options_(options) {}

  __device__ void init() {}

  template <class Span>
  __device__ void score(const Span& span, int begin_tile, int end_tile, OutputRows<float> target) const {
    Team::sync();  // the spare memory is free
    Operands::load(params_, [&](int member) { return span.row_of(member); }, span.num_rows, queries_);
    Team::sync();  // the queries are written
    const auto score_rows = [&](int position, int slot, const auto& keys) {
#pragma unroll 1
      for (int member = 0; member < span.num_rows; ++member) {
        const bool is_within = position < span.lengths[member];
        if (!__any_sync(Warp::kAll, is_within)) continue;
        const float score =
            keys.score(params_, queries_ + member * octets_of(params_), span.row_of(member), is_within ? slot : -1);
        if (is_within) target.row(member)[position] = score;
      }
    };
    Operands::template for_each_key<false>(params_.cache, options_, span.line, begin_tile, end_tile,
                                           lesser(span.max_length, end_tile * gpu::kTileKeys), score_rows);
    Team::sync();  // the scores are written
  }

 private:
  static constexpr int kMaxOctets = kSpareBytes / sizeof(Octet);

  Octet* queries_;
  const IndexerParams& params_;
  const Params& options_;
};

}  // namespace kvsieve::portable

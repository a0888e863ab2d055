// A kernel that picks the k best of rows of scores in global memory. A block takes one row at a time. Rows that would
// keep it much longer than the others are first cut into pieces, whose blocks select together.
//
// Rows: Score, and for the whole team unless it says otherwise
//   count()                              how many jobs there are
//   job(index)                           a SelectJob; by any thread
//   prefetch(index, first, size)         before these scores are read
//   check(index, first, size, list, n)   takes a list of n counted entries for a piece, and returns its size
//   writer<kIsPlain>(index, list)        for a piece, with is_plain() and needs_all(), as in JointSelect's Output
//   write(index, list, count)            takes a job's picks, or a count of -1 for one with no scores
// Rows that are never cut leave out check, writer and what goes with it.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "kvsieve/limits.h"
#include "select/joint_select.cuh"
#include "select/select_plan.cuh"
#include "select/sizes.h"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {

template <class Score>
struct SelectJob {
  int size;
  const Score* scores;
  const int* tags;  // or null, for positions

  __device__ ScoreStream<Score> part(int first, int most) const {
    return {.scores = scores + first,
            .size = lesser(most, size - first),
            .first_tag = tags != nullptr ? 0 : first,
            .tags = tags != nullptr ? tags + first : nullptr};
  }
};

template <class Rows>
concept MayBeCut = requires(const Rows& rows) { rows.needs_all(); };

template <class Rows>
struct SelectParams {
  Rows rows;
  Exchange exchange;
  SelectGrid grid;
  int k;
  int list_capacity;
};

// The list follows this.
struct alignas(16) SelectKernelStorage {
  PieceStorage piece;
  SelectPlanStorage plan;
};

// JointSelect's Output.
template <class Rows>
struct JobOutput {
  const Rows& rows;
  CandidateList list;
  int job;

  __device__ bool is_plain() const { return rows.is_plain(); }
  __device__ bool needs_all() const { return rows.needs_all(); }
  __device__ void write(int /*piece*/, int count) const { rows.write(job, list, count); }

  template <bool kIsPlain>
  __device__ auto of(int /*piece*/) const {
    return rows.template writer<kIsPlain>(job, list);
  }
};

template <class Stream, class Rows>
__device__ void select_piece(const SelectParams<Rows>& params, int num_pieces) {
  using Joint = JointSelect<1>;
  auto& storage = dynamic_shared<SelectKernelStorage>();
  const CandidateList list(storage.piece.select, &storage + 1, params.list_capacity);
  const RollCall roll_call = params.exchange.roll_call(num_pieces);
  const Piece piece = storage.piece.piece;
  const int job = storage.plan.cut_job;
  const int first = piece.index * piece.max_size;
  const auto stream = params.rows.job(job).part(first, piece.max_size);
  const bool clears = piece.is_last() && Warp::uniform_index() == Team::kWarps - 2;
  if (clears) params.exchange.mail(piece.slot).clear(piece.count);
  if (Warp::index() == Joint::kAnsweringWarp) roll_call.answer();
  params.rows.prefetch(job, first, stream.size);
  const int size = params.rows.check(job, first, stream.size, list, Stream::gather(list, params.k, stream));
  if (Team::thread() == 0) storage.piece.size = size;
  if (clears) __threadfence();
  Team::sync();  // the list is written and counted

  const bool is_written =
      Joint(&storage.piece, 1, list, params.exchange, params.k).run(roll_call, JobOutput<Rows>{params.rows, list, job});
  if (!is_written && piece.is_last()) params.rows.write(job, list, 0);
}

template <class Rows, int kBlocksPerSm, bool kCuts>
__global__ void __launch_bounds__(Team::kThreads, kBlocksPerSm)
    select_kernel(const __grid_constant__ SelectParams<Rows> params) {
  using Stream = StreamSelect<typename Rows::Score, kBlocksPerSm == 2>;
  auto& storage = dynamic_shared<SelectKernelStorage>();
  storage.piece.init();
  wait_for_earlier_kernels(params);

  SelectPlan plan(storage.plan, params.exchange, params.rows.count());
  if constexpr (kCuts) {
    if (plan.can_cut()) {
      const int size = Team::thread() < params.rows.count() ? params.rows.job(Team::thread()).size : 0;
      plan.cut(size, params.grid, params.list_capacity, storage.piece);
      if (static_cast<int>(blockIdx.x) < plan.num_pieces()) select_piece<Stream>(params, plan.num_pieces());
    }
  }

#pragma unroll 1
  for (int index = plan.next_job(); index >= 0; index = plan.next_job()) {
    const CandidateList list(storage.piece.select, &storage + 1, params.list_capacity);
    const auto job = params.rows.job(index);
    params.rows.prefetch(index, 0, job.size);
    params.rows.write(index, list, job.size == 0 ? -1 : Stream::pick(list, params.k, job.part(0, job.size)).count);
  }
}

template <class Rows>
void launch_select(const DeviceFacts& device, const Rows& rows, int k, const Exchange& exchange, const SelectGrid& grid,
                   void* stream) {
  // What a block leaves of the SM's memory is L1, which bounds the loads in flight. A block with an SM to itself takes
  // more than half, so that no other joins it.
  constexpr std::size_t kAloneBytes = 131 * 1024;
  constexpr std::size_t kLargeBytes = 99 * 1024;
  constexpr std::size_t kSmallBytes = 81 * 1024;
  static_assert(CandidateList::capacity_in(kLargeBytes - sizeof(SelectKernelStorage), kMaxK) >=
                min_stream_capacity(kMaxK));
  const bool is_alone = grid.blocks <= device.num_sms;
  const std::size_t bytes =
      is_alone ? std::min(kAloneBytes, device.max_shared_bytes) : (k > kMaxK / 2 ? kLargeBytes : kSmallBytes);
  const SelectParams<Rows> params{rows, exchange, grid, k,
                                  CandidateList::capacity_in(bytes - sizeof(SelectKernelStorage), k)};
  const LaunchShape shape{grid.blocks, Team::kThreads, bytes};
  if constexpr (MayBeCut<Rows>) {
    if (grid.min_split_size > 0)
      return launch_dependent<select_kernel<Rows, 1, true>, kAloneBytes>(device, shape, stream, params);
  }
  if (is_alone) return launch_dependent<select_kernel<Rows, 1, false>, kAloneBytes>(device, shape, stream, params);
  launch_dependent<select_kernel<Rows, 2, false>, kLargeBytes>(device, shape, stream, params);
}

}  // namespace kvsieve::gpu

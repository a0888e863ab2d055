// A kernel that picks the k best of rows of scores in global memory. A block takes whole rows, through a JobBatch if
// they suit it and otherwise through StreamSelect. Rows that would keep it much longer than the others are first cut
// into pieces, whose blocks select together.
//
// Rows: Score, and for the whole team unless it says otherwise
//   count()                              how many jobs there are
//   job(index)                           a SelectJob; by any thread
//   prefetch(index, first, size)         before these scores are read
//   check(index, first, size, list, n)   takes a list of n counted entries for a piece, and returns its size
//   writer<kIsPlain>(index, list)        for a piece, with is_plain() and needs_all(), as in JointSelect's Output
//   write(index, list, count)            takes a job's picks, or a count of -1 for one with no scores
//   target(index)                        a RowTarget, by any thread. It saves most jobs from going through write().
// Rows that are never cut leave out check, writer and what goes with it. Any may leave out target.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "kvsieve/limits.h"
#include "select/job_batch.cuh"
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
concept HasTargets = requires(const Rows& rows) { rows.target(0); };

template <class Rows>
struct SelectParams {
  Rows rows;
  Exchange exchange;
  SelectGrid grid;
  int k;
  int list_capacity;
  BracketLimits limits;
};

// The list follows this.
struct alignas(128) SelectKernelStorage {
  PieceStorage piece;
  SelectPlanStorage plan;
  JobBatch batch;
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

// For any job.
template <class Stream, class Rows>
__device__ void select_streamed(const SelectParams<Rows>& params, int index) {
  auto& storage = dynamic_shared<SelectKernelStorage>();
  const CandidateList list(storage.piece.select, &storage + 1, params.list_capacity);
  const auto job = params.rows.job(index);
  params.rows.prefetch(index, 0, job.size);
  params.rows.write(index, list, job.size == 0 ? -1 : Stream::pick(list, params.k, job.part(0, job.size)).count);
}

// Inlined, it would make a kernel with few registers spill.
template <class Stream, class Rows>
__device__ __noinline__ void select_streamed_apart(const SelectParams<Rows>& params, int index) {
  select_streamed<Stream>(params, index);
}

// Only blocks with an SM to themselves cut rows, and only the others work in crews.
template <class Rows, int kBlocksPerSm>
__global__ void __launch_bounds__(Team::kThreads, kBlocksPerSm)
    select_kernel(const __grid_constant__ SelectParams<Rows> params) {
  constexpr bool kIsPaired = kBlocksPerSm == 2;
  constexpr int kMaxCrewShift = kIsPaired ? Crew::kMaxShift : 0;
  using Stream = StreamSelect<typename Rows::Score, kIsPaired>;
  auto& storage = dynamic_shared<SelectKernelStorage>();
  storage.piece.init();
  wait_for_earlier_kernels(params);

  SelectPlan plan(storage.plan, params.exchange, Warp::uniform(params.rows.count()));
  if constexpr (!kIsPaired && MayBeCut<Rows>) {
    if (params.grid.min_split_size > 0 && plan.can_cut()) {
      const int size = Team::thread() < params.rows.count() ? params.rows.job(Team::thread()).size : 0;
      plan.cut(size, params.grid, params.list_capacity, storage.piece);
      if (static_cast<int>(blockIdx.x) < plan.num_pieces()) {
        select_piece<Stream>(params, plan.num_pieces());
        Team::sync();  // tells the compiler that the lanes are together again: see Warp::rejoin
      }
    }
  }

#pragma unroll 1
  while (true) {
    const int index = plan.next_jobs();
    unsigned places = Warp::uniform(static_cast<int>(__ballot_sync(Warp::kAll, index >= 0)));
    if (places == 0) return;
    if constexpr (HasTargets<Rows>) {
      if (params.limits.max_sizes[0] > 0) {
        storage.batch.describe<kMaxCrewShift>(params.rows, index, params.limits);
        places &= ~storage.batch.select<typename Rows::Score, kMaxCrewShift>(
            params.k, storage.piece.select.histogram, reinterpret_cast<char*>(&storage + 1), params.limits.bytes);
      }
    }
#pragma unroll 1
    for (; places != 0; places = JobBatch::after_first(places)) {
      const int job = Warp::from_lane(index, JobBatch::first(places));
      kIsPaired ? select_streamed_apart<Stream>(params, job) : select_streamed<Stream>(params, job);
      Team::sync();  // as above
    }
    Team::sync();  // the batch is read
  }
}

// `usual_size` is that of most rows, or 0 if it is not known. Pairs of blocks leave more L1 for rows that are too long
// to bracket.
template <class Rows>
void launch_select(const DeviceFacts& device, const Rows& rows, int k, const Exchange& exchange, const SelectGrid& grid,
                   void* stream, int usual_size = 0) {
  // What a block leaves of the SM's memory is L1, which bounds StreamSelect's loads in flight. A block with an SM to
  // itself takes more than half, so that no other joins it.
  constexpr int kAloneBytes = 131 * 1024;
  constexpr int kHalfBytes = 113 * 1024;
  constexpr int kLargeBytes = 99 * 1024;
  constexpr int kSmallBytes = 81 * 1024;
  constexpr int kOwnBytes = sizeof(SelectKernelStorage);
  static_assert(CandidateList::capacity_in(kLargeBytes - kOwnBytes, kMaxK) >= min_stream_capacity(kMaxK));
  const auto limits_in = [&](int bytes) { return BracketLimits::of<typename Rows::Score>(bytes - kOwnBytes, k); };
  const auto most_bytes = static_cast<int>(device.max_shared_bytes);
  const bool is_alone = grid.blocks <= device.num_sms;
  int bytes = k > kMaxK / 2 ? kLargeBytes : kSmallBytes;
  if (is_alone) {
    bytes = std::min(kAloneBytes, most_bytes);
  } else if (HasTargets<Rows> && most_bytes >= 2 * kHalfBytes && usual_size <= limits_in(kHalfBytes).max_sizes[0]) {
    bytes = kHalfBytes;
  }

  SelectParams<Rows> params{
      rows, exchange, grid, k, CandidateList::capacity_in(bytes - kOwnBytes, k), limits_in(bytes)};
  const LaunchShape shape{grid.blocks, Team::kThreads, static_cast<std::size_t>(bytes)};
  if (is_alone) return launch_dependent<select_kernel<Rows, 1>, kAloneBytes>(device, shape, stream, params);
  launch_dependent<select_kernel<Rows, 2>, kHalfBytes>(device, shape, stream, params);
}

}  // namespace kvsieve::gpu

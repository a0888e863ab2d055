// A kernel that picks the k best of rows of scores in global memory. A block takes one row at a time. When there are
// fewer rows than SMs, a long row is split over several, and the last of them to finish selects among their picks.
//
// Rows: Score, and for the whole team
//   count()                   how many jobs there are
//   job(index)                a SelectJob
//   write(index, list, count) takes a job's picks, or a count of -1 for one with no scores
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "kvsieve/limits.h"
#include "select/row_pieces.cuh"
#include "select/sizes.h"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {

template <class Score>
struct SelectJob {
  int size;
  const Score* scores;
  const int* tags;  // or null, for positions
};

// Where the parts of split rows meet.
struct SplitScratch {
  std::uint32_t* arrivals = nullptr;  // kMaxBlocks counters, zero before a launch and again after it
  void* picks = nullptr;

  KVSIEVE_HOST_DEVICE static constexpr int picks_bytes(int k, int num_sms) { return 8 * round_up(k, 4) * num_sms; }
};

template <class Rows>
struct SelectParams {
  Rows rows;
  SplitScratch split;
  int k;
  int num_sms;  // at most kMaxBlocks
  int list_capacity;
};

// The list follows this.
struct alignas(16) SelectKernelStorage {
  StreamStorage stream;
};

// The parts and their picks take equally long to read when there are sqrt(size / k) of them.
__device__ inline int row_parts(int size, int k, int most) {
  if (size < kMinSplitSize) return 1;
  return lesser(static_cast<int>(sqrtf(__fdividef(static_cast<float>(size), static_cast<float>(k)))), most);
}

template <class Rows, int kBlocksPerSm>
__global__ void __launch_bounds__(Team::kThreads, kBlocksPerSm)
    select_kernel(const __grid_constant__ SelectParams<Rows> params) {
  using Score = typename Rows::Score;
  auto& storage = dynamic_shared<SelectKernelStorage>();
  const int k = params.k;
  const StreamList list(storage.stream.select, &storage + 1, params.list_capacity);
  const auto pick = [&]<class Any>(const ScoreStream<Any>& stream) {
    return StreamSelect<Any, kBlocksPerSm == 2>::pick(&storage.stream, &storage + 1, params.list_capacity, k, stream)
        .count;
  };
  storage.stream.select.init();
  wait_for_earlier_kernels(params);

  const int num_jobs = params.rows.count();
  const int max_parts =
      params.split.picks == nullptr || num_jobs > params.num_sms / 2 ? 1 : max_row_parts(num_jobs, params.num_sms);
#pragma unroll 1
  for (unsigned round = 0; round * gridDim.x < num_jobs * max_parts; ++round) {
    // Every other round runs backwards, which evens out lengths that rise or fall with the row.
    const unsigned index = round * gridDim.x + (round % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x);
    if (index >= num_jobs * max_parts) return;
    const int job_index = static_cast<int>(max_parts > 1 ? index % num_jobs : index);
    const int part = max_parts > 1 ? static_cast<int>(index / num_jobs) : 0;
    const SelectJob<Score> job = params.rows.job(job_index);
    const int parts = row_parts(job.size, k, max_parts);
    if (part >= parts) continue;

    const int part_size = parts > 1 ? round_up<unsigned>(ceil_div<unsigned>(job.size, parts), 4) : job.size;
    const int first = part * part_size;
    int count = job.size == 0 ? -1
                              : pick(ScoreStream<Score>{.scores = job.scores + first,
                                                        .size = lesser(part_size, job.size - first),
                                                        .first_tag = job.tags != nullptr ? 0 : first,
                                                        .tags = job.tags != nullptr ? job.tags + first : nullptr});
    if (parts > 1) {
      const int each = round_up(k, 4);
      const Candidates picks =
          Candidates::at(params.split.picks, each * params.num_sms).from(job_index * max_parts * each);
      list.store_picks(picks.from(part * each), count, each);
      if (!Team::arrives_last(params.split.arrivals + job_index, parts)) continue;
      count = pick(ScoreStream<float>{.scores = picks.scores, .size = parts * each, .tags = picks.tags});
    }
    params.rows.write(job_index, list, count);
  }
}

template <class Rows>
void launch_select(const DeviceFacts& device, const Rows& rows, int k, const SplitScratch& split,
                   const SelectGrid& grid, void* stream) {
  // What a block leaves of the SM's memory is L1, which bounds the loads in flight. A block with an SM to itself takes
  // more than half, so that no other joins it.
  constexpr std::size_t kAloneBytes = 131 * 1024;
  constexpr std::size_t kLargeBytes = 97 * 1024;
  constexpr std::size_t kSmallBytes = 81 * 1024;
  static_assert(shared_list_capacity(kLargeBytes - sizeof(SelectKernelStorage), kMaxK) >= min_stream_capacity(kMaxK));
  const bool is_alone = grid.blocks <= device.num_sms;
  const std::size_t bytes =
      is_alone ? std::min(kAloneBytes, device.max_shared_bytes) : (k > kMaxK / 2 ? kLargeBytes : kSmallBytes);
  const SelectParams<Rows> params{rows, split, k, grid.split_blocks,
                                  shared_list_capacity(bytes - sizeof(SelectKernelStorage), k)};
  const LaunchShape shape{grid.blocks, Team::kThreads, bytes};
  if (is_alone) return launch_dependent<select_kernel<Rows, 1>, kAloneBytes>(device, shape, stream, params);
  launch_dependent<select_kernel<Rows, 2>, kLargeBytes>(device, shape, stream, params);
}

}  // namespace kvsieve::gpu

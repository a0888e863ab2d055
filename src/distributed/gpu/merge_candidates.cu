// merge_candidates on a GPU, with one team for each row.
#include <cmath>
#include <cstddef>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/runtime.h"
#include "distributed/backends.h"
#include "distributed/gpu/candidate_select.cuh"
#include "distributed/gpu/pick_order.cuh"
#include "distributed/gpu/storage.cuh"

namespace kvsieve::gpu {
namespace {

constexpr int kFewOwn = 4;  // picks for each thread, which is enough up to k = 2,048

// The number of the first `count` values that are below `limit`. They ascend.
__device__ int count_below(const int* values, int count, int limit) {
  int below = 0;
#pragma unroll 1
  for (int step = 1 << (31 - __clz(count | 1)); step > 0; step >>= 1) {
    if (below + step <= count && values[below + step - 1] < limit) below += step;
  }
  return below;
}

template <int kOwn>
__global__ void __launch_bounds__(Team::kThreads, kOwn == kFewOwn ? 2 : 1)
    merge_candidates_kernel(const __grid_constant__ CandidateParams params, const ListShape shape) {
  using Storage = CandidateStorage<kOwn>;
  auto& storage = dynamic_shared<Storage>();
  storage.select.init();
  wait_for_earlier_kernels(params);

  const int row = static_cast<int>(blockIdx.x);
  const int count = CandidateSelect<kOwn>(params, shape, storage, row).run();

  // The picks' positions and slots load while the ranks' picks are counted.
  OwnPick picks[kOwn];
  int slots[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int candidate = storage.picked[Storage::own_pick(i)];
    picks[i] = {-1, 0, Storage::own_pick(i)};
    if (candidate >= 0)
      picks[i] = {params.k.quotient(candidate), params.local_position(row, candidate), picks[i].place};
    slots[i] = picks[i].rank == params.rank ? params.slots.row(row)[candidate - params.rank * params.k] : -1;
  }
  if (Team::thread() <= params.num_ranks) {
    storage.picks_before[Team::thread()] = count_below(storage.picked, count, Team::thread() * params.k);
  }
  int* positions = storage.template list<int>();
#pragma unroll
  for (OwnPick& pick : picks) {
    if (pick.rank < 0) continue;
    pick.position = params.global_position(pick.rank, pick.position, storage.keys_before[pick.rank]);
    positions[pick.place] = pick.position;
  }
  Team::sync();  // the counts and the positions are written

  const int first_own = storage.picks_before[params.rank];
  const int num_own = storage.picks_before[params.rank + 1] - first_own;
  std::int32_t* out = params.out.row(row);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int index = Storage::own_pick(i);
    if (picks[i].rank == params.rank) out[index - first_own] = slots[i];
    if (index >= num_own && index < params.k) out[index] = -1;
  }
  if (Team::thread() == 0) *params.out_counts.row(row) = num_own;

#pragma unroll 1
  for (int width = 1; params.is_interleaved && width < params.num_ranks; width *= 2) {
    merge_neighbours(storage, params.num_ranks, width, picks);
  }
  std::int32_t* out_positions = params.out_positions.row(row);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int index = Storage::own_pick(i);
    if (index < params.k) out_positions[index] = index < count ? positions[index] : -1;
  }

  if (params.out_scores.data == nullptr) return;
  float* out_scores = params.out_scores.row(row);
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int index = Storage::own_pick(i);
    if (index < count) {
      out_scores[picks[i].place] = params.score(row, storage.picked[index]);
    } else if (index < params.k) {
      out_scores[index] = -INFINITY;
    }
  }
}

bool has_fours(const CandidateParams& params) {
  const RankRows<const float>& scores = params.scores;
  return reinterpret_cast<std::uintptr_t>(scores.data) % sizeof(float4) == 0 && params.k % 4 == 0 &&
         scores.row_stride % 4 == 0 && scores.rank_stride % 4 == 0;
}

template <int kOwn>
void launch(const CandidateParams& params, void* stream) {
  using Storage = CandidateStorage<kOwn>;
  constexpr std::size_t kLeastSharedBytes = 99 << 10;  // of any card
  static_assert(sizeof(Storage) + (Storage::kMaxPicks + 4) * sizeof(float) <= kLeastSharedBytes);

  const DeviceFacts& device = current_device_facts();
  const int room = 4 * static_cast<int>((device.max_shared_bytes - sizeof(Storage)) / sizeof(float4));
  const int capacity = lesser(round_up(params.num_candidates(), 4), lesser(room, int{ListSelect::kMaxSize}));
  launch_dependent<merge_candidates_kernel<kOwn>, sizeof(Storage) + ListSelect::kMaxSize * sizeof(float)>(
      device, {params.num_rows, Team::kThreads, sizeof(Storage) + capacity * sizeof(float)}, stream, params,
      ListShape{capacity, has_fours(params)});
}

}  // namespace

void merge_candidates(const CandidateParams& params, const Context& context) {
  if (params.k <= CandidateStorage<kFewOwn>::kMaxPicks) return launch<kFewOwn>(params, context.stream);
  launch<kMaxK / Team::kThreads>(params, context.stream);
}

}  // namespace kvsieve::gpu

// The whole rows that a block of select_kernel takes next, and how BracketSelect works through those that suit it.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "select/bracket_select.cuh"
#include "select/crew.cuh"
#include "select/row_target.cuh"

namespace kvsieve::gpu {

// What a block's shared memory allows.
struct BracketLimits {
  int bytes = 0;
  int max_sizes[Crew::kMaxShift + 1] = {};  // of a row, by the crews' shift

  template <class Score>
  static BracketLimits of(int bytes, int k) {
    BracketLimits limits{bytes};
    for (int shift = 0; shift <= Crew::kMaxShift; ++shift)
      limits.max_sizes[shift] = BracketSelect<Score>::max_size(crew_bytes(bytes, shift), k, Team::kWarps >> shift);
    return limits;
  }

  KVSIEVE_HOST_DEVICE static int crew_bytes(int bytes, int shift) { return bytes >> shift >> 7 << 7; }
};

// Up to 32 jobs, in shared memory. The masks have a bit for each place. Methods are called by the whole team.
struct JobBatch {
  struct alignas(16) Job {
    const void* scores;
    int size;
  };

  Job jobs[Warp::kThreads];
  RowTarget targets[Warp::kThreads];
  unsigned fitting[Crew::kMaxShift + 1];  // the rows that BracketSelect can take, by the crews' shift
  unsigned targeted;                      // those with a target
  unsigned failed;                        // and those for which what was written there is wrong

  // A lane passes its place's job, or -1. Two warps describe the jobs at once.
  template <int kMaxShift, class Rows>
  __device__ void describe(const Rows& rows, int index, const BracketLimits& limits) {
    const int warp = Warp::uniform_index();
    if (warp == 0) {
      const auto job = index >= 0 ? rows.job(index) : decltype(rows.job(0)){};
      jobs[Warp::lane()] = {job.scores, job.size};
#pragma unroll
      for (int shift = 0; shift <= kMaxShift; ++shift) {
        const int size = shift == 0 ? job.size : AlignedRow(job.scores, job.size).end;
        const unsigned places =
            __ballot_sync(Warp::kAll, job.tags == nullptr && job.size > 0 && size <= limits.max_sizes[shift]);
        if (Warp::lane() == 0) fitting[shift] = 2 * __popc(places) > 1 << shift ? places : 0;
      }
    } else if (warp == 1) {
      const RowTarget target = index >= 0 ? rows.target(index) : RowTarget{};
      targets[Warp::lane()] = target;
      const unsigned places = __ballot_sync(Warp::kAll, target.results != nullptr);
      if (Warp::lane() == 0) targeted = places, failed = 0;
    }
  }

  // Returns the places that are done. Short rows go to small crews, if there are enough of them, since much of a row's
  // work is the same for each of its warps. `histogram` and `memory` are as BracketSelect takes them for the team.
  //
  // Inlined, it would spill, and the compiler would lose track of which lanes are together: see Warp::rejoin.
  template <class Score, int kMaxShift>
  __device__ __noinline__ unsigned select(int k, int* histogram, char* memory, int team_bytes) {
    __builtin_assume(__isShared(this));
    __builtin_assume(__isShared(histogram));
    __builtin_assume(__isShared(memory));
    Team::sync();  // the batch is written
    unsigned done = 0;
#pragma unroll 1
    for (int shift = kMaxShift; shift >= 0; --shift) {
      const unsigned places = Warp::uniform(static_cast<int>(fitting[shift] & targeted)) & ~done;
      if (places == 0) continue;
      Team::sync();  // the smaller crews are done
      const Crew crew(shift);
      const int bytes = BracketLimits::crew_bytes(team_bytes, shift);
      select_in_turn<Score>(crew, k, histogram + crew.index() * crew.bins(), memory + crew.index() * bytes, bytes,
                            places);
      done |= places;
    }
    Team::sync();  // the failures are noted
    return done & ~Warp::uniform(static_cast<int>(failed));
  }

  __device__ static int first(unsigned places) { return __ffs(static_cast<int>(places)) - 1; }

  __device__ static unsigned after_first(unsigned places, int count = 1) {
#pragma unroll
    for (int i = 0; i < 1 << Crew::kMaxShift; ++i) places &= places - (i < count);
    return places;
  }

 private:
  template <class Score>
  __device__ void select_in_turn(Crew crew, int k, int* histogram, char* memory, int bytes, unsigned places) {
#pragma unroll 1
    for (places = after_first(places, crew.index()); places != 0;) {
      crew.sync();  // the memory is free
      const int place = first(places);
      places = after_first(places, crew.count());
      const auto* scores = static_cast<const Score*>(jobs[place].scores);
      __builtin_assume(__isGlobal(scores));
      const int size = Warp::uniform(jobs[place].size);
      if (crew.warp() == crew.warps() - 1) targets[place].prefetch(size);
      const BracketSelect<Score> select(crew, histogram, memory, bytes, {scores, size}, k);
      const int count = select.pick([&] {
        if (places == 0 || crew.thread() != crew.threads() - 1) return;
        const Job next = jobs[first(places)];
        AlignedRow(static_cast<const Score*>(next.scores), next.size).prefetch_start();
      });
      const RowTarget target = targets[place];
      const bool met_unseen = target.write(crew, select.positions(), k, scores);
      if (met_unseen || (target.needs_all && count < k)) atomicOr(&failed, 1U << place);
      if (target.discards_scores) {
        if (target.scores != nullptr) crew.sync();  // the picks' scores are read
        discard(crew, scores, size);
      }
      Warp::rejoin();
    }
  }
};

}  // namespace kvsieve::gpu

// The scratch memory through which the blocks that share a row select together. See JointSelect.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/portability.h"
#include "cuda/ptx/sm80.cuh"
#include "cuda/team.cuh"
#include "cuda/workspace.h"
#include "select/boundary.cuh"
#include "select/candidate_list.cuh"

namespace kvsieve::gpu {

// A row's histogram, summed over its pieces. Each warp adds to a group of bins.
struct RowBins {
  static constexpr int kSumBits = 24;
  static_assert(kMaxBlocks < 1 << (32 - kSumBits) && kMaxBlocks * CandidateList::kMaxCapacity < 1 << kSumBits);

  struct Group {
    std::uint32_t tally;  // the pieces that have added theirs, and under that the bins' sum
    alignas(16) std::uint32_t rest_of_sector[4];
    std::uint64_t pairs[2][Warp::kThreads];  // so that an instruction's lanes fill whole sectors
  };
  Group groups[Team::kWarps];

  // By the team.
  __device__ void clear() {
    Group& group = groups[Warp::index()];
    reinterpret_cast<int4*>(group.pairs)[Warp::lane()] = {};
    if (Warp::lane() == 0) group.tally = 0;
  }

  // By the team. Adds a piece's bins, and returns what each held before.
  __device__ int4 add(int4 own) {
    Group& group = groups[Warp::index()];
    const int2 first = ptx::add_pair_unless_zero(&group.pairs[0][Warp::lane()], {own.x, own.y});
    const int2 second = ptx::add_pair_unless_zero(&group.pairs[1][Warp::lane()], {own.z, own.w});
    const int sum = Warp::sum(sum_of(own));
    if (Warp::lane() == 0) atomicAdd(&group.tally, (1 << kSumBits) + sum);
    return {first.x, first.y, second.x, second.y};
  }

  // A thread's bins as they stand.
  struct Reading {
    int4 sizes;
    std::uint32_t tally;

    // By a warp. The bins and the tally may land in any order, so the sum tells.
    __device__ bool is_of(int pieces) const {
      return tally == (static_cast<std::uint32_t>(pieces) << kSumBits) + Warp::sum(sum_of(sizes));
    }
    __device__ int pieces() const { return static_cast<int>(tally >> kSumBits); }
    __device__ BoundarySearch search() const { return {sizes, static_cast<int>(tally % (1 << kSumBits))}; }
  };

  __device__ void read(Reading& reading, bool with_bins) const {
    const Group& group = groups[Warp::index()];
    if (with_bins) {
      const int2 first = ptx::load_fresh_pair(&group.pairs[0][Warp::lane()]);
      const int2 second = ptx::load_fresh_pair(&group.pairs[1][Warp::lane()]);
      reading.sizes = {first.x, first.y, second.x, second.y};
    }
    reading.tally = ptx::load_fresh(&group.tally);
  }
};
static_assert(sizeof(RowBins) == kRowBinsBytes);

// What the pieces tell each other of the boundary. Every eight bytes show whether they have been written.
struct RowMail {
  alignas(16) int2 finalists[kMaxFinalists];  // a score_order, and 1 more than its piece
  // The round over a piece's sure picks, with the lowest of its undecided scores. Then the same over their number, with
  // the highest.
  int2 reports[kMaxBlocks][2];
  RowBins spare_bins;  // for every other round

  // By a warp of one of the row's pieces, which must pass a __threadfence() before the piece's bins are added.
  __device__ void clear(int pieces) {
#pragma unroll
    for (int i = 0; i < kMaxFinalists / 2; i += Warp::kThreads)
      reinterpret_cast<int4*>(finalists)[i + Warp::lane()] = {};
#pragma unroll 1
    for (int i = Warp::lane(); i < pieces; i += Warp::kThreads) reinterpret_cast<int4*>(reports)[i] = {};
  }
};

// Tells the blocks of a launch whether they may wait for each other. They may once all have started. If one is still
// missing after a while, it may need the SM of a block that waits, and so nobody does.
//
// Each block calls both methods once, by a warp, and syncs in between. The word counts the calls, and the last leaves
// it zero.
class RollCall {
 public:
  __device__ RollCall(std::uint32_t* word, int num_blocks) : word_(word), num_blocks_(num_blocks) {}

  __device__ void answer() const {
    if (Warp::lane() == 0) atomicAdd(word_, 1);
  }

  // The same in every block.
  __device__ bool is_complete() const {
    const std::uint32_t last = 2 * num_blocks_ - 1;
#pragma unroll 1
    for (int polls = 0;; ++polls) {
      const std::uint32_t seen = Warp::from_lane(ptx::load_fresh(word_), 0);
      if (seen >= kCalledOff) {
        if (Warp::lane() == 0) atomicInc(word_, kCalledOff + last);
        return false;
      }
      if (seen >= num_blocks_) {
        if (Warp::lane() == 0) atomicInc(word_, last);
        return true;
      }
      if (polls >= kPatience && Warp::lane() == 0) atomicCAS(word_, seen, seen + kCalledOff);
    }
  }

 private:
  static constexpr std::uint32_t kCalledOff = 1 << 16;
  static constexpr int kPatience = 24;  // about 10 us, which is also what doing without costs a long row

  std::uint32_t* word_;
  std::uint32_t num_blocks_;
};

// A launch has up to `num_slots` cut rows, with twice as many pieces.
class Exchange {
 public:
  Exchange() = default;
  Exchange(void* workspace, int k, int num_slots)
      : workspace_(workspace),
        mail_(zeros_part().then(num_slots * sizeof(RowMail))),
        picks_(mail_.then(8 * 2 * num_slots * round_up(k, 4))) {}

  [[nodiscard]] KVSIEVE_HOST_DEVICE bool given() const { return workspace_ != nullptr; }
  [[nodiscard]] KVSIEVE_HOST_DEVICE WorkspacePart last_part() const { return picks_; }

  __device__ RollCall roll_call(int num_blocks) const {
    return {roll_call_part().in<std::uint32_t>(workspace_), num_blocks};
  }

  __device__ RowMail& mail(int slot) const { return mail_.in<RowMail>(workspace_)[slot]; }
  __device__ RowBins& bins(int slot, int round) const {
    return round % 2 == 0 ? row_bins_part().in<RowBins>(workspace_)[slot] : mail(slot).spare_bins;
  }

  __device__ std::uint32_t* tickets() const { return roll_call_part().in<std::uint32_t>(workspace_) + 16; }

  // For blocks that may not wait.
  __device__ std::uint32_t* arrivals(int slot) const { return counters_part().in<std::uint32_t>(workspace_) + slot; }
  __device__ Candidates picks() const { return Candidates::at(picks_.in(workspace_), picks_.bytes / 8); }

 private:
  void* workspace_ = nullptr;
  WorkspacePart mail_;
  WorkspacePart picks_;
};

}  // namespace kvsieve::gpu

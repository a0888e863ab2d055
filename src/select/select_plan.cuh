// Hands select_kernel's jobs out to its blocks. Every block comes to the same plan.
//
// Without a cut they take the jobs in turn, 32 at a time. After one, the first blocks have a piece each, the others
// start on the long jobs, and the rest go by ticket.
#pragma once

#include <cstdint>

#include "base/portability.h"
#include "cuda/team.cuh"
#include "select/joint_select.cuh"
#include "select/sizes.h"

namespace kvsieve::gpu {

struct SelectPlanStorage {
  int cut_job;  // that the block's piece is of
  int ticket;
  std::uint16_t whole_jobs[kMaxPlannedRows];
};

// Methods are called by the whole team.
class SelectPlan {
 public:
  __device__ SelectPlan(SelectPlanStorage& storage, const Exchange& exchange, int num_jobs)
      : storage_(storage), exchange_(exchange), num_whole_(num_jobs) {}

  __device__ bool can_cut() const { return num_whole_ <= kMaxPlannedRows; }
  __device__ int num_pieces() const { return num_pieces_; }

  // Thread j passes the size of job j. Describes this block's piece, if it has one, and syncs.
  __device__ void cut(int size, const SelectGrid& grid, int list_capacity, PieceStorage& own) {
    static_assert(kMaxPlannedRows == Team::kThreads);
    const int warps = ceil_div<unsigned>(num_whole_, Warp::kThreads);
    if (Warp::uniform_index() < greater(warps, 1))
      Planner{own.select.scans, warps}.plan(*this, size, grid, list_capacity, own.piece);
    Team::sync();  // the plan is written
    num_pieces_ = Warp::uniform(storage_.ticket) >> 16;
    num_whole_ = Warp::uniform(storage_.ticket) & 0xffff;
  }

  // Up to 32 jobs, one for each of a warp's first lanes. The others get -1.
  __device__ int next_jobs() {
    const int round = round_++;
    if (num_pieces_ >= 0) {
      const int job = next_after_cut(round);
      return Warp::lane() == 0 ? job : -1;
    }
    // Every other turn runs backwards, which evens out lengths that rise or fall with the row.
    const unsigned block = Warp::lane() % 2 == 0 ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const std::int64_t place = std::int64_t{round * Warp::kThreads + Warp::lane()} * gridDim.x + block;
    return place < num_whole_ ? static_cast<int>(place) : -1;
  }

 private:
  __device__ int next_after_cut(int round) const {
    const int started = static_cast<int>(gridDim.x) - num_pieces_;
    int place = static_cast<int>(blockIdx.x) - num_pieces_;
    if (round > 0 || place < 0 || place >= num_whole_) {
      if (num_whole_ <= started) return -1;
      // Every block draws one ticket too many, and the last of all leaves the count at 0.
      Team::sync();  // the last ticket is read
      if (Team::thread() == 0) storage_.ticket = atomicInc(exchange_.tickets(), num_whole_ - started + gridDim.x - 1);
      Team::sync();  // this one is written
      place = started + storage_.ticket;
    }
    return place < num_whole_ ? storage_.whole_jobs[place] : -1;
  }

  // The warps that have jobs.
  struct Planner {
    // A piece that does not fit the list is selected twice, which takes as long as reading so many scores.
    static constexpr int kSecondSelectionSize = 72 * 1024;

    Team::ScanStorage* scans;
    int warps;

    __device__ Team::Scan sum(int turn, int value) const {
      const int through = Warp::inclusive_sum(value);
      if (warps <= 1) return {through - value, Warp::from_lane(through, Warp::kThreads - 1)};
      if (Warp::lane() == Warp::kThreads - 1) scans[turn].warp_totals[Warp::index()] = through;
      asm volatile("bar.sync 3, %0;" ::"r"(warps * Warp::kThreads) : "memory");
      const int total = Warp::lane() < warps ? scans[turn].warp_totals[Warp::lane()] : 0;
      return {Warp::sum(Warp::lane() < Warp::index() ? total : 0) + through - value, Warp::sum(total)};
    }

    __device__ int total(int turn, int value) const { return warps <= 1 ? Warp::sum(value) : sum(turn, value).total; }

    __device__ void plan(const SelectPlan& result, int size, const SelectGrid& grid, int list_capacity,
                         Piece& own) const {
      const int job = Team::thread();
      const unsigned tiles = tiles_of(size);
      const int blocks = static_cast<int>(gridDim.x);

      // Rounding up adds less than a piece to each job, and at most doubles those of the cut ones.
      const int shares = greater(lesser(greater(blocks - result.num_whole_, blocks / 2), kMaxBlocks - 1), 1);
      const unsigned all_tiles = total(0, tiles);
      const unsigned share_tiles = greater<int>(ceil_div<unsigned>(all_tiles, shares), tiles_of(grid.min_piece_size));
      if (2 * result.num_whole_ > blocks - 8 && total(1, 4 * tiles * result.num_whole_ > 5U * all_tiles) == 0) {
        if (job == 0)
          result.storage_.ticket = -(1 << 16) | result.num_whole_;  // they are many and alike, so there is no plan
        return;
      }
      const unsigned fitting_tiles = lesser<unsigned>(share_tiles, (list_capacity - 8) / kTileKeys);
      int pieces = size >= grid.min_split_size ? ceil_div(tiles, fitting_tiles) : 1;
      if (fitting_tiles < share_tiles) {
        // Then only the longest jobs can be cut into pieces that fit. Failing that, the pieces are longer.
        const int counted = lesser(pieces, 2 * kMaxBlocks);
        int least = 2;
        for (int turn = 2; least <= 8; least *= 2, turn ^= 3) {
          if (total(turn, pieces > least ? counted + (pieces >= kMaxBlocks ? blocks : 0) : 0) <=
              lesser(blocks, 2 * kMaxBlocks - 2))
            break;
        }
        if (least > 8) {
          pieces = tiles >= share_tiles + tiles_of(kSecondSelectionSize) ? ceil_div(tiles, share_tiles) : 1;
        } else if (pieces <= least) {
          pieces = 1;
        }
      }

      const bool is_whole = pieces <= 1 && job < result.num_whole_;
      const bool is_long = tiles > fitting_tiles;
      const Team::Scan scan =
          sum(fitting_tiles < share_tiles ? 0 : 2, pieces > 1 ? pieces << 20 : is_whole << (is_long ? 10 : 0));
      const int first_block = scan.before >> 20;
      if (const int index = static_cast<int>(blockIdx.x) - first_block; pieces > 1 && index >= 0 && index < pieces) {
        own = {index, pieces, first_block / 2, first_block,
               static_cast<int>(ceil_div<unsigned>(tiles, pieces)) * kTileKeys};
        result.storage_.cut_job = job;
      }
      const int num_long = scan.total >> 10 & 1023;
      if (is_whole)
        result.storage_.whole_jobs[is_long ? scan.before >> 10 & 1023 : num_long + (scan.before & 1023)] = job;
      if (job == 0) result.storage_.ticket = scan.total >> 20 << 16 | (num_long + (scan.total & 1023));
    }
  };

  SelectPlanStorage& storage_;
  const Exchange& exchange_;
  int num_whole_;
  int num_pieces_ = -1;  // until a cut
  int round_ = 0;
};

}  // namespace kvsieve::gpu

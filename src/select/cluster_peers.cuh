// Lets the teams of a cluster run one TeamSelect, each on its part of a row. The parts follow the blocks' ranks.
//
// At each step every block sends a few numbers to all, and all come to the same decision. A block waits for everything
// that is sent to it, so none is written after it has ended.
#pragma once

#include "base/portability.h"
#include "cuda/ptx/cluster.cuh"
#include "cuda/ptx/memory_barrier.cuh"
#include "cuda/team.cuh"
#include "select/team_select.cuh"

namespace kvsieve::gpu {

// For one selection. Methods are called by the whole team, which is the whole block, unless they say otherwise.
class ClusterPeers {
 public:
  // A mailbox is used again only after a step for which the team has synced, so its last contents are read by then.
  template <class Message>
  struct Mailbox {
    ptx::MemoryBarrier landed;
    Message from[Cluster::kMaxBlocks];
  };

  struct Storage {
    Mailbox<int[Team::kWarps]> warp_sizes;    // of each warp's bins together
    Mailbox<int2[Warp::kThreads]> bin_sizes;  // of the warp that has the boundary
    Mailbox<int2> ranges;
    Mailbox<int2> counts;
    Mailbox<int2> votes;
    ptx::MemoryBarrier finalists_landed;
  };

  // Syncs the cluster. Blocks that it lacks count as having no scores.
  __device__ explicit ClusterPeers(Storage& storage) : storage_(storage) {
    if (Warp::index() < Cluster::kMaxBlocks) {
      storage.warp_sizes.from[Warp::index()][Warp::lane() % Team::kWarps] = 0;
      storage.bin_sizes.from[Warp::index()][Warp::lane()] = {};
    }
    if (Team::thread() == Team::kThreads - 1) {
      for (ptx::MemoryBarrier* landed : {&storage.warp_sizes.landed, &storage.bin_sizes.landed, &storage.ranges.landed,
                                         &storage.counts.landed, &storage.votes.landed, &storage.finalists_landed}) {
        landed->init(1);
      }
    }
    Cluster::sync();
  }

  // Sums a thread's two bins over all blocks, if its warp has the boundary. Sending whole histograms would take longer
  // than finding that warp first.
  __device__ BinPair sum_bins(int2 sizes, int wanted) {
    parity_ ^= 1;
    const int warp = find_warp(Warp::sum(sizes.x + sizes.y), wanted);
    if (warp != Warp::uniform_index()) return {};

    auto& box = storage_.bin_sizes;
    send_to_all(&box.from[Cluster::rank()][Warp::lane()], sizes, box.landed);
    if (Warp::lane() == 0) box.landed.arrive_expecting(Cluster::size() * sizeof(box.from[0]));
    box.landed.wait(parity_);
    BinPair bins{};
#pragma unroll
    for (int block = 0; block < Cluster::kMaxBlocks; ++block) {
      if (block == Cluster::rank()) bins.in_earlier_parts = bins.sizes;
      const int2 more = box.from[block][Warp::lane()];
      bins.sizes = {bins.sizes.x + more.x, bins.sizes.y + more.y};
    }
    const int size = bins.sizes.x + bins.sizes.y;
    bins.wanted = wanted + size - Warp::inclusive_sum(size);
    return bins;
  }

  // At most once after each sum_bins. Each block's range goes to some lane.
  __device__ int2 trade_ranges(int2 range) const { return trade(storage_.ranges, range, range, parity_); }

  // Each block has some of `count` finalists, this one those from `begin` to `end`. Afterwards all have all.
  __device__ void share_finalists(float* finalists, int begin, int end, int count) const {
    if (const int i = begin + Team::thread(); i < end)
      send_to_all(finalists + i, finalists[i], storage_.finalists_landed);
    receive(storage_.finalists_landed, count * sizeof(float), 0);
  }

  // How many of this part's ties are among the first `wanted` of the row. It also places the part's picks.
  __device__ int share_ties(int picked, int ties, int wanted) {
    const int2 counts = trade(storage_.counts, {picked, ties}, {}, 0);
    const bool is_earlier = Warp::lane() < Cluster::rank();
    const int earlier_ties = lesser(Warp::sum(is_earlier ? counts.y : 0), wanted);
    first_pick_ = Warp::sum(is_earlier ? counts.x : 0) + earlier_ties;
    num_picks_ = Warp::sum(counts.x) + wanted;
    return lesser(ties, wanted - earlier_ties);
  }

  // After the selection: how many picks the earlier parts have, and the whole row.
  __device__ int first_pick() const { return first_pick_; }
  __device__ int num_picks() const { return num_picks_; }

  // Once. Whether any thread of the cluster passes true.
  __device__ bool any(bool value) const {
    return __any_sync(Warp::kAll, trade(storage_.votes, {Team::sync_any(value), 0}, {}, 0).x);
  }

 private:
  __device__ static void receive(ptx::MemoryBarrier& landed, int bytes, int parity) {
    if (Team::thread() == 0) landed.arrive_expecting(bytes);
    landed.wait(parity);
  }

  template <class Message>
  __device__ static void receive(Mailbox<Message>& box, int parity) {
    receive(box.landed, Cluster::size() * sizeof(Message), parity);
  }

  template <class T>
  __device__ static void send_to_all(T* target, T value, const ptx::MemoryBarrier& landed) {
#pragma unroll 4
    for (int block = 0; block < Cluster::size(); ++block) Cluster::send(block, target, value, landed);
  }

  // Lane b gets block b's value, and the other lanes `none`.
  __device__ static int2 trade(Mailbox<int2>& box, int2 value, int2 none, int parity) {
    if (Team::thread() < Cluster::size()) Cluster::send(Team::thread(), &box.from[Cluster::rank()], value, box.landed);
    receive(box, parity);
    return Warp::lane() < Cluster::size() ? box.from[Warp::lane()] : none;
  }

  // The warp whose bins hold the last wanted score of all blocks. Those of the warps before it are taken from `wanted`.
  __device__ int find_warp(int own_size, int& wanted) const {
    auto& box = storage_.warp_sizes;
    if (Warp::lane() < Cluster::size())
      Cluster::send(Warp::lane(), &box.from[Cluster::rank()][Warp::index()], own_size, box.landed);
    receive(box, parity_);
    int size = 0;
#pragma unroll
    for (int block = 0; block < Cluster::kMaxBlocks; ++block) size += box.from[block][Warp::lane() % Team::kWarps];
    const int through = Warp::inclusive_sum(size);
    const int warp = Warp::first(through >= wanted);
    wanted -= Warp::from_lane(through - size, warp);
    return warp;
  }

  Storage& storage_;
  int parity_ = 1;  // of the latest histogram
  int first_pick_ = 0;
  int num_picks_ = 0;
};

}  // namespace kvsieve::gpu

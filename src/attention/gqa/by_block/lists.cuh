// Sorts a slab's picks by block, and cuts each block's readers into items. The order of both is left to chance, and no
// result depends on it.
#pragma once

#include <cstdint>

#include "attention/gqa/by_block/launch.h"
#include "cuda/team.cuh"

namespace kvsieve::gpu::by_block {

// A run is the neighbouring rows of one request. A team takes those that start in its stripe of rows.
inline constexpr int kStripeRows = Warp::kThreads;

class Lister {
  static constexpr int kBins = 4096;  // blocks at a time

 public:
  struct Storage {
    int bins[kBins];
    int lengths[kMaxSlabRows];
    Team::ScanStorage scans[2];
    int end_row;
    int longest;
    int first_item;
  };

  __device__ Lister(Storage& storage, const Launch& params, int key_head)
      : storage_(storage), params_(params), key_head_(key_head) {}

  __device__ void list_stripe(int stripe) {
    const int first = params_.first_row + stripe * kStripeRows;
    const int row = first + Warp::lane();
    const bool starts = row < slab_end() && (row == params_.first_row || request(row) != request(row - 1));
#pragma unroll 1
    for (unsigned runs = __ballot_sync(Warp::kAll, starts); runs != 0; runs &= runs - 1)
      list_run(first + __ffs(static_cast<int>(runs)) - 1);
  }

 private:
  __device__ int slab_end() const { return params_.first_row + params_.slab_rows; }
  __device__ int request(int row) const { return params_.paging.request(row); }

  __device__ void list_run(int first_row) {
    first_row_ = first_row;
    request_ = request(first_row);
    if (Team::thread() == 0) {
      storage_.end_row = slab_end();
      storage_.longest = 0;
    }
    Team::sync();
    for (int row = first_row + Team::thread(); row < slab_end(); row += Team::kThreads) {
      if (request(row) == request_) continue;
      atomicMin(&storage_.end_row, row);
      break;
    }
    Team::sync();
    end_row_ = storage_.end_row;
    int longest = 0;
    for (int row = first_row + Team::thread(); row < end_row_; row += Team::kThreads)
      longest = greater(longest, storage_.lengths[row - params_.first_row] = params_.paging.length(row));
    __syncwarp();
    longest = __reduce_max_sync(Warp::kAll, longest);
    if (Warp::lane() == 0) atomicMax(&storage_.longest, longest);
    Team::sync();
    longest = storage_.longest;
    next_reader_ = params_.first_of_lists(key_head_) + (first_row - params_.first_row) * params_.width;
    Team::sync();  // they are read
#pragma unroll 1
    for (int first_block = 0; first_block * kKeys < longest; first_block += kBins) list_blocks(first_block, longest);
  }

  // Calls visit(bin, reader) for each of the run's picks among the blocks from `first_block` on.
  template <class Visit>
  __device__ void for_picks(int first_block, Visit visit) const {
    constexpr int kBatch = 16;
    const int end = (end_row_ - params_.first_row) * params_.width;
#pragma unroll 1
    for (int first = (first_row_ - params_.first_row) * params_.width + Team::thread(); first < end;
         first += kBatch * Team::kThreads) {
      RawIndex blocks[kBatch];
      int lengths[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pick = lesser(first + i * Team::kThreads, end - 1);
        const int row = params_.first_row + params_.row_picks.quotient(pick);
        blocks[i] = params_.block(row, key_head_, params_.row_picks.remainder(pick));
        lengths[i] = storage_.lengths[row - params_.first_row];
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int pick = first + i * Team::kThreads;
        const int length = lengths[i];
        if (pick >= end || !blocks[i].below(ceil_div<unsigned>(length, kKeys))) continue;
        if (const unsigned bin = blocks[i].low - first_block; bin < kBins)
          visit(bin, Reader{static_cast<std::uint32_t>(lesser(length - blocks[i].low * kKeys, int{kKeys})),
                            static_cast<std::uint32_t>(pick)});
      }
    }
  }

  __device__ int items_of(int readers) const {
    return params_.item_readers.quotient(readers + params_.item_readers - 1);
  }

  __device__ void list_blocks(int first_block, int longest) {
    const int num_bins = lesser(ceil_div(longest, kKeys) - first_block, int{kBins});
    const int each = ceil_div(num_bins, Team::kThreads);
    const int first_bin = Team::thread() * each;
    const int end_bin = lesser(first_bin + each, num_bins);
    for (int bin = first_bin; bin < end_bin; ++bin) storage_.bins[bin] = 0;
    Team::sync();
    for_picks(first_block, [&](int bin, Reader) { atomicAdd(storage_.bins + bin, 1); });
    Team::sync();

    int own_readers = 0;
    int own_items = 0;
    for (int bin = first_bin; bin < end_bin; ++bin) {
      own_readers += storage_.bins[bin];
      own_items += items_of(storage_.bins[bin]);
    }
    const Team::Scan readers = Team::exclusive_sum(storage_.scans[0], own_readers);
    const Team::Scan items = Team::exclusive_sum(storage_.scans[1], own_items);
    if (Team::thread() == 0) storage_.first_item = atomicAdd(&params_.scratch.counters[key_head_].items, items.total);
    Team::sync();

    Item* item = params_.scratch.items + params_.first_of_lists(key_head_) + storage_.first_item + items.before;
    int reader = next_reader_ + readers.before;
    for (int bin = first_bin; bin < end_bin; ++bin) {
      const int block = first_block + bin;
      const int end = reader + storage_.bins[bin];
      storage_.bins[bin] = reader;
      for (; reader < end; reader += params_.item_readers) {
        *item++ = {request_, block, reader, static_cast<std::uint16_t>(lesser<int>(end - reader, params_.item_readers)),
                   static_cast<std::uint16_t>(lesser(longest - block * kKeys, int{kKeys}))};
      }
      reader = end;
    }
    next_reader_ += readers.total;
    Team::sync();
    for_picks(first_block,
              [&](int bin, Reader own) { params_.scratch.readers[atomicAdd(storage_.bins + bin, 1)] = own; });
    Team::sync();
  }

  Storage& storage_;
  const Launch& params_;
  int key_head_;
  int request_;  // these are of the run
  int first_row_;
  int end_row_;
  int next_reader_;
};

}  // namespace kvsieve::gpu::by_block

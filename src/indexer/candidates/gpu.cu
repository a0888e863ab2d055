// The tables of candidate blocks on sm_80 and later, by kernels with a block of threads for each row.
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/ptx/sm80.cuh"
#include "cuda/runtime.h"
#include "cuda/team.cuh"
#include "indexer/candidates/tables.h"

namespace kvsieve::gpu {
namespace {

constexpr int kOwnBlocks = kMaxCandidates / Team::kThreads;

// Sorts blocks and drops repeats with a bit for each block of a window of the row. A rank is the bits before.
class Window {
  static constexpr int kMaxOwnWords = 9;
  static constexpr int kMaxWords = kMaxOwnWords * Team::kThreads;

 public:
  static constexpr int kMaxBlocks = 32 * kMaxWords;

  struct Storage {
    std::uint32_t words[kMaxWords];
    int ranks[kMaxWords];
    Team::ScanStorage scan;
  };

  // A thread has a run of words. An odd number keeps a warp's runs in different banks.
  __device__ Window(Storage& storage, int first, int size)
      : storage_(storage), first_(first), size_(size), own_words_(ceil_div(size, 32 * Team::kThreads) | 1) {}

  __device__ bool has(int block) const { return block >= first_ && block - first_ < size_; }

  // By the team. Returns the number of different blocks in the window. Syncs before and after.
  __device__ int mark(const int (&blocks)[kOwnBlocks]) const {
    const int begin = Team::thread() * own_words_;
    Team::sync();  // the last window is read
    for (int i = 0; i < own_words_; ++i) storage_.words[begin + i] = 0;
    Team::sync();  // the words are cleared
#pragma unroll
    for (const int block : blocks) {
      if (has(block)) atomicOr(&storage_.words[word_of(block)], bit_of(block));
    }
    Team::sync();  // the bits are set

    int own = 0;
    for (int i = 0; i < own_words_; ++i) own += __popc(storage_.words[begin + i]);
    const Team::Scan scan = Team::exclusive_sum(storage_.scan, own);
    for (int i = 0, rank = scan.before; i < own_words_; ++i) {
      storage_.ranks[begin + i] = rank;
      rank += __popc(storage_.words[begin + i]);
    }
    Team::sync();  // the ranks are written
    return scan.total;
  }

  __device__ int rank(int block) const {
    return storage_.ranks[word_of(block)] + __popc(storage_.words[word_of(block)] & (bit_of(block) - 1));
  }

 private:
  __device__ int word_of(int block) const { return (block - first_) >> 5; }
  __device__ std::uint32_t bit_of(int block) const { return 1U << ((block - first_) & 31); }

  Storage& storage_;
  int first_;
  int size_;
  int own_words_;
};

__global__ void __launch_bounds__(Team::kThreads) tables_kernel(const __grid_constant__ CandidateTables tables) {
  __shared__ Window::Storage storage;
  wait_for_earlier_kernels(tables);
  const GivenCandidates& given = tables.given;
  const int row = static_cast<int>(blockIdx.x);

  // The candidates are read along with the length, not after it.
  const auto column = [](int i) { return i * Team::kThreads + Team::thread(); };
  const auto read = [&](int at) { return given.lines.raw_or(at < given.count, tables.first_row + row, at, INT32_MAX); };
  RawIndex listed[kOwnBlocks];
  RawIndex following[kOwnBlocks];
#pragma unroll
  for (int i = 0; i < kOwnBlocks; ++i) listed[i] = read(column(i)), following[i] = read(column(i) + 1);
  const int length = tables.indexer.length(tables.first_row + row);
  const TableLine line = length > 0 ? tables.indexer.table_line(tables.first_row + row) : TableLine{};
  const int num_blocks = given.in_row(length);

  // Their page ids arrive while they are sorted.
  int blocks[kOwnBlocks];
  bool has_last = false;
  bool is_unsorted = false;
#pragma unroll
  for (int i = 0; i < kOwnBlocks; ++i) {
    blocks[i] = listed[i].below(num_blocks) ? listed[i].low : -1;
    is_unsorted |= following[i].below(num_blocks) && (blocks[i] < 0 || blocks[i] >= following[i].low);
    if (blocks[i] < 0) continue;
    has_last |= blocks[i] == num_blocks - 1;
    const int page = tables.indexer.cache.page_of(blocks[i] << given.shift);
    if (line.pages.data != nullptr) ptx::prefetch_to_l1(line.pages.shifted(page * line.pages.stride).data);
  }

  // As out_candidates leaves them, a block's rank is its column.
  if (!Team::sync_any(is_unsorted)) {
    if (Team::thread() == 0 && blocks[0] < 0) tables.lengths[row] = 0;
#pragma unroll
    for (int i = 0; i < kOwnBlocks; ++i) {
      if (column(i) >= tables.shape.max_blocks) break;
      tables.write_block(row, column(i), blocks[i], length, line);
      if (blocks[i] >= 0 && !following[i].below(num_blocks))
        tables.lengths[row] = keys_in_blocks(given, column(i) + 1, blocks[i] == num_blocks - 1, length);
    }
    return;
  }

  // The threads that hold the same block write the same values.
  int count = 0;
#pragma unroll 1
  for (int first = 0; first < num_blocks; first += Window::kMaxBlocks) {
    const Window window(storage, first, lesser(num_blocks - first, int{Window::kMaxBlocks}));
    const int marked = window.mark(blocks);
#pragma unroll
    for (const int block : blocks) {
      if (window.has(block)) tables.write_block(row, count + window.rank(block), block, length, line);
    }
    count += marked;
  }

  const int num_keys = keys_in_blocks(given, count, Team::sync_any(has_last), length);
  if (Team::thread() == 0) tables.lengths[row] = num_keys;
#pragma unroll 1
  for (int i = tables.end_of(count) + Team::thread(); i < tables.shape.width; i += Team::kThreads) {
    tables.granules.row(row)[i] = -1;
  }
}

__global__ void __launch_bounds__(Team::kThreads)
    positions_kernel(const __grid_constant__ CandidateTables tables, OutputRows<std::int32_t> positions, int k) {
  wait_for_earlier_kernels();
  const int row = static_cast<int>(blockIdx.x);
  for (int i = Team::thread(); i < k; i += Team::kThreads) tables.restore(row, positions.row(row)[i]);
}

}  // namespace

void write_tables(const CandidateTables& tables, const Context& context) {
  launch_dependent<tables_kernel>(current_device_facts(), {tables.num_rows, Team::kThreads}, context.stream, tables);
}

void restore_positions(const CandidateTables& tables, const TopkParams& topk, const Context& context) {
  launch_dependent<positions_kernel>(current_device_facts(), {tables.num_rows, Team::kThreads}, context.stream, tables,
                                     topk.positions, topk.k);
}

}  // namespace kvsieve::gpu

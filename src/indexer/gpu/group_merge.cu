#include "indexer/gpu/group_merge.cuh"

#include <cstddef>

#include "common/launch.cuh"
#include "common/ptx.cuh"
#include "common/team.cuh"
#include "indexer/gpu/outputs.cuh"
#include "kvsieve/limits.h"
#include "select/stream_select.cuh"

namespace kvsieve::gpu {
namespace {

constexpr std::size_t kSharedBytes = 99 * 1024;
constexpr int kBlocksPerSm = 2;

struct MergeParams {
  IndexerParams indexer;
  TopkParams topk;
  GroupScratch scratch;
  int num_blocks;
};

// The list follows this.
struct alignas(16) MergeKernelStorage {
  StreamStorage stream;
  Team::ScanStorage scan;
  CutGroup group;
  int first_block;
  int member;
};

constexpr std::size_t kListBytes = kSharedBytes - sizeof(MergeKernelStorage);
static_assert(shared_list_capacity(kListBytes, kMaxK) >= StreamSelect::min_capacity(kMaxK));

// The cut rows are numbered, and the blocks take them in turn.
__global__ void __launch_bounds__(Team::kThreads, kBlocksPerSm)
    merge_kernel(const __grid_constant__ MergeParams params) {
  auto& storage = dynamic_shared<MergeKernelStorage>();
  const int k = params.topk.k;
  const StreamSelect::List list(storage.stream.select, &storage + 1, shared_list_capacity(kListBytes, k));
  ptx::let_next_kernel_launch();
  storage.stream.select.init();
  ptx::wait_for_earlier_kernels();

  const CutGroup own = Team::thread() < params.num_blocks ? params.scratch.cut_group(Team::thread()) : CutGroup{};
  const Team::Scan rows = Team::exclusive_sum(storage.scan, own.num_rows);
#pragma unroll 1
  for (int job = static_cast<int>(blockIdx.x); job < rows.total; job += static_cast<int>(gridDim.x)) {
    Team::sync();  // the last job is read
    if (job >= rows.before && job < rows.before + own.num_rows) {
      storage.group = own;
      storage.first_block = Team::thread();
      storage.member = job - rows.before;
    }
    Team::sync();  // the job is written

    const CutGroup& group = storage.group;
    const int row = group.row + storage.member;
    if (params.indexer.length(row) <= k) continue;
    const Candidates later = params.scratch.later_pieces(storage.member, storage.first_block);
    const Selection best =
        StreamSelect::pick(&storage.stream, &storage + 1, list.capacity(), k,
                           {.scores = later.scores,
                            .tags = later.tags,
                            .first_tag = 0,
                            .size = (group.num_pieces - 1) * group.piece_size,
                            .earlier = params.scratch.first_piece(storage.member, storage.first_block),
                            .num_earlier = group.piece_size,
                            .bound = kNoBound});
    const TableLine line = params.indexer.table_line(row);
    write_picks(params.indexer, params.topk, row, &line, list, best.count);
  }
}

}  // namespace

void merge_cut_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                      const GroupScratch& scratch, int num_rows, int num_blocks, void* stream) {
  const LaunchShape shape{lesser(num_rows, kBlocksPerSm * device.num_sms), Team::kThreads, kSharedBytes};
  launch_dependent<merge_kernel, kSharedBytes>(device, shape, stream, MergeParams{indexer, topk, scratch, num_blocks});
}

}  // namespace kvsieve::gpu

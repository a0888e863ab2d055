#include "indexer/gpu/group_select.cuh"

#include "indexer/gpu/outputs.cuh"
#include "select/select_kernel.cuh"

namespace kvsieve::gpu {
namespace {

struct GroupRows {
  using Score = float;

  IndexerParams indexer;
  TopkParams topk;
  GroupScratch scratch;
  LaunchRows rows;
  unsigned num_blocks;

  __device__ int count() const {
    return scratch.report()->is_stored ? rows.end - rows.begin : static_cast<int>(num_blocks) * scratch.max_rows();
  }

  __device__ SelectJob<float> job(int index) const {
    const GroupReport& report = *scratch.report();
    if (report.is_stored) {
      const int row = rows.begin + index;
      const int offset = report.score_offsets[row % kMaxGroupLaunchRows];
      return {row, indexer.length_above(row, topk.k), scratch.scores() + offset, nullptr};
    }
    const int member = static_cast<int>(index / num_blocks);
    const int first_block = static_cast<int>(index % num_blocks);
    const CutGroup group = report.cut_groups[first_block];
    if (member >= group.num_rows || indexer.length_above(group.row + member, topk.k) == 0) return {};
    const Candidates pieces = scratch.piece(member, first_block, 0);
    return {group.row + member, group.num_pieces * scratch.piece_size(), pieces.scores, pieces.tags};
  }

  __device__ void write(int row, const StreamList& list, int count) const {
    const TableLine line = indexer.table_line(row);
    write_picks(indexer, topk, row, &line, list, count);
  }
};

}  // namespace

void select_after_groups(const DeviceFacts& device, const IndexerParams& indexer, const TopkParams& topk,
                         const GroupScratch& scratch, const LaunchRows& rows, int num_blocks, void* stream) {
  const int blocks = rows.end - rows.begin > device.num_sms ? 2 * device.num_sms : device.num_sms;
  launch_select(device, GroupRows{indexer, topk, scratch, rows, static_cast<unsigned>(num_blocks)}, topk.k,
                scratch.split(), blocks, stream);
}

}  // namespace kvsieve::gpu

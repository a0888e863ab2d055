// Launches what the indexer's route names, with the scorers of either GPU back end.
#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <utility>

#include "cuda/counters.h"
#include "cuda/launch.cuh"
#include "indexer/candidates/epilogue.cuh"
#include "indexer/decode/kernel.cuh"
#include "indexer/decode/topk_epilogue.cuh"
#include "indexer/gpu/scores_epilogue.cuh"
#include "indexer/grouped/kernel.cuh"
#include "indexer/grouped/prefix_schedule.cuh"
#include "indexer/grouped/select.cuh"
#include "indexer/grouped/topk_epilogue.cuh"
#include "indexer/keep/epilogue.cuh"
#include "indexer/route.h"
#include "kvsieve/context.h"

namespace kvsieve::gpu {

template <class Scorer, class GroupScorer>
class IndexerDispatch {
  using Kernel = IndexerStep::Kernel;
  using Rival = IndexerStep::Rival;

 public:
  IndexerDispatch(const IndexerParams& indexer, const Context& context)
      : source_(Scorer::make_params(indexer)),
        indexer_(indexer),
        context_(context),
        device_(current_device_facts()),
        card_(device_, context.max_sms) {}

  void topk(const TopkParams& topk, const TopkOptions& options) const {
    const WantedCandidates& wanted = options.wanted;
    IndexerShape shape = shape_for(topk);
    shape.k = topk.k;
    shape.has_prefix_order = options.order.given();
    shape.keeps_ends = options.keep.given();
    if (wanted.given()) shape.want_candidates(wanted);
    IndexerRoute(shape, card_, [&](const IndexerStep& step) {
      switch (step.kernel) {
        case Kernel::kClear:
          return clear_counters(device_, context_, step.cut_rows);
        case Kernel::kDecode:
          return decode_topk(step, topk, wanted);
        case Kernel::kGrouped:
          if (wanted.given()) return grouped_with_candidates(step, topk, wanted);
          if (options.keep.given()) return grouped_keeping(step, topk, options.keep);
          return grouped_topk<GroupShare>(step, topk, {step.rival == Rival::kByRows, done_flag(step, topk)});
        case Kernel::kPrefixes:
          return grouped_topk<PrefixShare>(step, topk, {options.order, flag(topk)});
        case Kernel::kSelect:
          return select_after_groups(device_, indexer_, topk, group_scratch(topk), exchange(topk.k), select_grid(step),
                                     context_.stream);
        case Kernel::kSelectBlocks:
          return select_blocks(device_, indexer_, wanted, scratch_with_maxima(topk, wanted).second, step.rows,
                               exchange(wanted.num_chosen()), select_grid(step), context_.stream);
      }
    }).follow();
  }

  void scores(const ScoresParams& scores) const {
    IndexerRoute(shape_for(scores), card_, [&](const IndexerStep& step) {
      if (step.kernel == Kernel::kDecode) return decode<ScoresEpilogue<PagedParams>>(step, scores, 0, nullptr);
      grouped<GroupShare, ScoresEpilogue<IndexerParams>>(step, GroupScorer::costs(indexer_), scores,
                                                         {step.rival == Rival::kByRows, nullptr});
    }).follow();
  }

 private:
  template <class Outputs>
  IndexerShape shape_for(const Outputs& outputs) const {
    return {.backend = Scorer::kBackend,
            .num_rows = indexer_.num_rows,
            .num_requests = indexer_.q_indptr.data != nullptr ? std::optional(indexer_.num_requests) : std::nullopt,
            .is_flat = indexer_.is_flat(),
            .max_length = indexer_.max_length,
            .expected_length = indexer_.expected_length,
            .has_hint = indexer_.has_hint,
            .max_unscored_length = outputs.max_unscored_length(),
            .unscored_width = outputs.unscored_width(),
            .workspace_is_clean = context_.workspace_is_clean};
  }

  // The workspace is laid out for the whole card, whatever the budget.
  Exchange exchange(int k) const { return {context_.workspace, k, max_blocks(device_.num_sms)}; }
  GroupScratch group_scratch(const TopkParams& topk) const {
    return {context_.workspace, topk.k, max_blocks(device_.num_sms), context_.workspace_bytes};
  }

  // That of the keys, and that of the maxima.
  std::pair<GroupScratch, GroupScratch> scratch_with_maxima(const TopkParams& topk,
                                                            const WantedCandidates& wanted) const {
    GroupScratch keys = group_scratch(topk);
    const GroupScratch maxima = keys.split_off(wanted.num_chosen(), wanted.shift);
    return {keys, maxima};
  }

  // They take the room of the keys' scores, which decode_kernel does not store.
  DecodeMaxima decode_maxima(const IndexerStep& step, const TopkParams& topk, const WantedCandidates& wanted) const {
    if (!wanted.given()) return {};
    const WorkspacePart jobs = exchange(std::max(topk.k, wanted.num_chosen())).last_part().then(sizeof(GroupJobs));
    const WorkspacePart rows = jobs.then(0, 16);
    return {wanted,
            scratch_with_maxima(topk, wanted).second,
            step.rows.begin,
            {rows.in<float>(context_.workspace), maxima_stride(wanted, indexer_.max_length)}};
  }

  SelectGrid select_grid(const IndexerStep& step) const {
    return {step.blocks, step.splits ? card_.tuning.min_split_size : 0, card_.tuning.min_piece_size};
  }

  int* flag(const TopkParams& topk) const {
    return group_scratch(topk).flag_part().template in<int>(context_.workspace);
  }

  const int* done_flag(const IndexerStep& step, const TopkParams& topk) const {
    return step.rival == Rival::kByPrefixes ? flag(topk) : nullptr;
  }

  static RowParts unscored_parts(const IndexerStep& step, std::int64_t width) {
    return {step.rows.end - step.rows.begin, width, step.blocks};
  }

  template <class Epilogue>
  void decode(const IndexerStep& step, const typename Epilogue::Params& epilogue, std::size_t list_bytes,
              const int* is_done) const {
    const KernelParams<Scorer, Epilogue> params{source_,
                                                indexer_,
                                                step.rows,
                                                {is_done, step.rival == Rival::kByRows},
                                                unscored_parts(step, epilogue.unscored_width()),
                                                epilogue};
    const LaunchShape shape{step.blocks, Scorer::kThreads, KernelStorage<Scorer, Epilogue>::bytes() + list_bytes};
    launch_dependent<decode_kernel<Scorer, Epilogue>, Scorer::kMaxSharedBytes>(device_, shape, context_.stream, params);
  }

  void decode_topk(const IndexerStep& step, const TopkParams& topk, const WantedCandidates& wanted) const {
    constexpr std::size_t kFixedBytes = KernelStorage<Scorer, TopkEpilogue>::bytes();
    static_assert(TopkEpilogue::serves(Scorer::kLeastSharedBytes - kFixedBytes, max_decode_k(Scorer::kBackend)));
    const std::size_t bytes = std::min(Scorer::kMaxSharedBytes, device_.max_shared_bytes);
    const int capacity = TopkEpilogue::capacity_in(bytes - kFixedBytes, topk.k);
    decode<TopkEpilogue>(step, {topk, exchange(topk.k), step.rows, capacity, decode_maxima(step, topk, wanted)},
                         CandidateList::bytes(capacity, topk.k), done_flag(step, topk));
  }

  template <class Share, class Epilogue>
  void grouped(const IndexerStep& step, GroupCosts costs, const typename Epilogue::Params& epilogue,
               const typename Share::Params& share) const {
    constexpr std::size_t kSharedBytes = sizeof(GroupKernelStorage<GroupScorer, Share, Epilogue>);
    static_assert(kSharedBytes <= GroupScorer::kMaxSharedBytes);
    costs.splits_rows = step.splits;
    const GroupKernelParams<GroupScorer, Share, Epilogue> params{
        source_, indexer_, step.rows, unscored_parts(step, epilogue.unscored_width()), costs, epilogue, share};
    launch_dependent<grouped_kernel<GroupScorer, Share, Epilogue>, kSharedBytes>(
        device_, {step.blocks, Team::kThreads, kSharedBytes}, context_.stream, params);
  }

  static int group_list_capacity(int k) {
    static_assert(CandidateList::capacity_in(GroupScorer::kSpareBytes, kMaxK) >= min_stream_capacity(kMaxK));
    return CandidateList::capacity_in(GroupScorer::kSpareBytes, k);
  }

  GroupCosts selecting_costs(const GroupScratch& scratch) const {
    GroupCosts costs = GroupScorer::costs(indexer_);
    costs.max_rows = std::min(costs.max_rows, scratch.max_rows());
    costs.selects = true;
    costs.max_stored_cost = scratch.max_stored_tiles();
    return costs;
  }

  template <class Share>
  void grouped_topk(const IndexerStep& step, const TopkParams& topk, const typename Share::Params& share) const {
    const GroupScratch scratch = group_scratch(topk);
    grouped<Share, GroupTopkEpilogue>(step, selecting_costs(scratch), {topk, scratch, group_list_capacity(topk.k)},
                                      share);
  }

  void grouped_keeping(const IndexerStep& step, const TopkParams& topk, KeptEnds keep) const {
    const GroupScratch scratch = group_scratch(topk);
    grouped<GroupShare, KeepEpilogue>(step, selecting_costs(scratch),
                                      {{topk, scratch, group_list_capacity(topk.k)}, keep}, {false, nullptr});
  }

  void grouped_with_candidates(const IndexerStep& step, const TopkParams& topk, const WantedCandidates& wanted) const {
    const auto [keys, maxima] = scratch_with_maxima(topk, wanted);
    GroupCosts costs = selecting_costs(keys);
    costs.max_stored_cost = std::min(costs.max_stored_cost, maxima.max_stored_tiles() << wanted.shift);
    const CandidatesEpilogue::Params epilogue{
        {topk, keys, group_list_capacity(topk.k)}, wanted, maxima, group_list_capacity(wanted.num_chosen())};
    grouped<GroupShare, CandidatesEpilogue>(step, costs, epilogue, {step.rival == Rival::kByRows, nullptr});
  }

  typename Scorer::Params source_;  // for both scorers
  const IndexerParams& indexer_;
  const Context& context_;
  const DeviceFacts& device_;
  Card card_;
};

}  // namespace kvsieve::gpu

// From the shapes of an indexer call and a card to its launches, for either GPU back end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "cuda/card.h"
#include "cuda/device.h"
#include "cuda/workspace.h"
#include "indexer/costs.h"
#include "indexer/decode/sizes.h"
#include "indexer/params.h"
#include "kvsieve/limits.h"

namespace kvsieve::gpu {

// The largest k whose candidate list fits decode_kernel's shared memory. Above it, grouped_kernel takes every call.
constexpr int max_decode_k(Backend backend) { return backend == Backend::kHopper ? 4096 : 2048; }

struct IndexerShape {
  Backend backend = Backend::kPortable;  // of the scorer
  int num_rows = 0;
  std::optional<int> num_requests;  // with a q_indptr
  bool is_flat = false;
  int max_length = 0;
  int expected_length = 0;
  bool has_hint = false;

  int k = 0;                        // 0 for index_scores
  int max_unscored_length = 0;      // rows up to this length need no scoring
  std::int64_t unscored_width = 0;  // the outputs of a row that may be written without scoring
  bool has_prefix_order = false;
  bool workspace_is_clean = false;
  CandidateBlocks wanted = {};  // out_candidates
  bool keeps_ends = false;

  // A row with more keys than its candidate blocks hold must be scored.
  void want_candidates(CandidateBlocks blocks) {
    wanted = blocks;
    max_unscored_length = std::min(max_unscored_length, blocks.max_keys());
  }
};

// Between the rows of maxima that decode_kernel writes for out_candidates.
inline int maxima_stride(CandidateBlocks wanted, int max_length) { return round_up(max_length >> wanted.shift, 4); }

struct IndexerStep {
  enum class Kernel : std::uint8_t { kClear, kDecode, kGrouped, kPrefixes, kSelect, kSelectBlocks };

  // The host reads no tensor. Where the right kernel depends on one, it launches both ways, and one way ends at once.
  enum class Rival : std::uint8_t {
    kNone,
    kByRows,      // grouped_kernel works if some request has several rows, and otherwise decode_kernel
    kByPrefixes,  // the second launch works if the one for prefixes found too little shared
  };

  Kernel kernel = Kernel::kClear;
  LaunchRows rows = {};
  int blocks = 1;
  Rival rival = Rival::kNone;
  bool splits = false;  // select_kernel may cut long rows into pieces
  int cut_rows = 0;     // whose bins are cleared
};

// Calls launch(IndexerStep) for each launch, in order.
template <class Launch>
class IndexerRoute {
  using Kernel = IndexerStep::Kernel;
  using Rival = IndexerStep::Rival;

 public:
  IndexerRoute(const IndexerShape& shape, const Card& card, Launch launch)
      : shape_(shape),
        card_(card),
        launch_(launch),
        max_blocks_(max_blocks(card.sms)),
        is_clean_(shape.workspace_is_clean) {}

  void follow() {
    if (shape_.keeps_ends || (shape_.wanted.given() && !decode_has_room_for_maxima()))
      return grouped(0, shape_.num_rows, Rival::kNone);
    if (shape_.has_prefix_order && !shape_.wanted.given() && prefixes_may_pay()) return prefixes();
    if (shape_.is_flat || !decode_takes_k()) return grouped(0, shape_.num_rows, Rival::kNone);
    if (!shape_.num_requests) return decode(0, shape_.num_rows, Rival::kNone);

    // A q_indptr with room for each row to be a request may also be a prefill's, padded with empty requests.
    const bool may_be_decode = *shape_.num_requests >= shape_.num_rows;
    if (is_small() && (selects() || may_be_decode)) return decode(0, shape_.num_rows, Rival::kNone);
    if (may_be_decode) decode(0, shape_.num_rows, Rival::kByRows);
    grouped(0, shape_.num_rows, may_be_decode ? Rival::kByRows : Rival::kNone);
  }

 private:
  [[nodiscard]] bool selects() const { return shape_.k > 0; }
  [[nodiscard]] bool decode_takes_k() const { return shape_.k <= max_decode_k(shape_.backend); }

  // GroupScratch::split_off leaves the keys this much with any k, and more the larger the blocks are.
  [[nodiscard]] bool decode_has_room_for_maxima() const {
    const std::int64_t room = std::int64_t{max_blocks_} << (shape_.wanted.size() >= 8 ? 19 : 18);
    return shape_.num_rows <= kMaxLaunchRows &&
           std::int64_t{4} * shape_.num_rows * maxima_stride(shape_.wanted, shape_.max_length) <= room;
  }

  // A small batch of speculative rows is faster as decode. The width of a table for a graph says nothing of its rows,
  // and so few are taken to be short.
  [[nodiscard]] bool is_small() const {
    const Tuning& tuning = card_.tuning;
    if (!shape_.has_hint && shape_.num_rows <= tuning.max_unhinted_decode_rows) return true;
    return shape_.num_rows <= max_blocks_ &&
           shape_.num_rows * tiles_of(shape_.expected_length) <= tuning.min_grouped_tiles_per_block * max_blocks_;
  }

  // Whether they would gain enough if all rows shared all keys.
  [[nodiscard]] bool prefixes_may_pay() const {
    const int rows = std::min(shape_.num_rows, kPrefixWindow);
    const int tiles = tiles_of(shape_.expected_length);
    const int gain = prefix_gain((rows - ceil_div(rows, kMaxGroupRows)) * tiles, rows * tiles);
    return shape_.max_length > shape_.k && gain > card_.tuning.prefix_gain_factor * min_prefix_gain(max_blocks_);
  }

  // Fewer blocks start and end sooner when the rows cannot fill the card. Any number gives the same result.
  void score(Kernel kernel, int begin, int num_rows, Rival rival) {
    const LaunchRows rows{begin, begin + num_rows, shape_.max_unscored_length};
    const std::int64_t row_blocks = scored_tiles(rows, shape_.expected_length) +
                                    ceil_div<std::int64_t>(shape_.unscored_width, card_.tuning.outputs_per_block);
    const auto blocks = static_cast<int>(std::clamp<std::int64_t>(num_rows * row_blocks, 1, max_blocks_));
    const bool picks = selects() && shape_.max_length > shape_.k;
    const bool splits = picks && kernel != Kernel::kDecode && may_split(num_rows, shape_.max_length);
    const bool chooses = shape_.wanted.given() && (kernel != Kernel::kDecode || rival == Rival::kNone);
    const bool splits_blocks = chooses && may_split(num_rows, shape_.max_length >> shape_.wanted.shift);
    // A table that is too short for any row to be scored leaves the workspace unused.
    const bool meets = splits || splits_blocks ||
                       (kernel == Kernel::kDecode && selects() && shape_.max_length > rows.max_unscored_length);
    if (meets && !std::exchange(is_clean_, true)) {
      const bool is_all =
          kernel == Kernel::kDecode && rival == Rival::kNone && shape_.num_rows <= blocks && !splits_blocks;
      launch_(IndexerStep{.kernel = Kernel::kClear,
                          .cut_rows = is_all ? bins_of_decode(num_rows, shape_.max_length) : kMaxBlocks});
    }
    launch_(IndexerStep{kernel, rows, blocks, rival, splits});
    const int whole_row_blocks = (card_.pairs_rows(num_rows) ? 2 : 1) * card_.sms;
    if (picks && kernel != Kernel::kDecode)
      launch_(IndexerStep{Kernel::kSelect, rows, splits ? card_.sms : whole_row_blocks, Rival::kNone, splits});
    if (chooses) {
      launch_(IndexerStep{Kernel::kSelectBlocks, rows, splits_blocks ? card_.sms : std::min(whole_row_blocks, num_rows),
                          Rival::kNone, splits_blocks});
    }
  }

  [[nodiscard]] bool may_split(int num_rows, int max_size) const {
    return num_rows <= std::min(card_.tuning.max_split_rows, kMaxPlannedRows) &&
           max_size >= card_.tuning.min_split_size;
  }

  void decode(int begin, int end, Rival rival) {
    for (int count = 0; begin < end; begin += count) {
      count = std::min(end - begin, kMaxLaunchRows);
      score(Kernel::kDecode, begin, count, rival);
    }
  }

  // In parts of equal size, so that none is left with a few rows.
  void grouped(int begin, int end, Rival rival) {
    const int max_rows = GroupCosts::max_launch_rows(shape_.max_length);
    for (int count = 0; begin < end; begin += count) {
      const int left = end - begin;
      count = left / ((left - 1) / max_rows + 1);
      score(Kernel::kGrouped, begin, count, rival);
    }
  }

  void prefixes() {
    for (int begin = 0, count = 0; begin < shape_.num_rows; begin += count) {
      count = std::min(shape_.num_rows - begin, kPrefixWindow);
      score(Kernel::kPrefixes, begin, count, Rival::kByPrefixes);
      if (decode_takes_k()) {
        decode(begin, begin + count, Rival::kByPrefixes);
      } else {
        grouped(begin, begin + count, Rival::kByPrefixes);
      }
    }
  }

  const IndexerShape& shape_;
  const Card& card_;
  Launch launch_;
  int max_blocks_;
  bool is_clean_;
};

}  // namespace kvsieve::gpu

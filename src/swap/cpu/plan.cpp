// Finds each pick's entry on the CPU, a row at a time.
#include <algorithm>
#include <cstring>
#include <numeric>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "base/faults.h"
#include "cpu/threads.h"
#include "swap/backends.h"

namespace kvsieve::cpu {
namespace {

struct Token {
  int position = 0;
  int first_pick = 0;
  int entry = -1;
  bool is_miss = false;
  int slot = -1;
  int source = -1;
};

class RowPlanner {
 public:
  RowPlanner(const PlanParams& params, const SwapRow& row, int index)
      : params_(params), row_(row), index_(index), held_(params.state.held[row.line]) {}

  void run() {
    list_tokens();
    find_hits();
    if (row_.fits()) {
      for (Token& token : tokens_) token.entry = token.position;
    } else {
      evict();
    }
    write_results();
  }

 private:
  void list_tokens() {
    token_at_.reserve(params_.k);
    token_of_pick_.assign(params_.k, -1);
    for (int pick = 0; pick < params_.k; ++pick) {
      const RawIndex position = params_.positions[index_].raw(pick);
      if (!position.below(row_.length)) continue;
      const auto [known, is_new] = token_at_.try_emplace(position.low, static_cast<int>(tokens_.size()));
      token_of_pick_[pick] = known->second;
      if (!is_new) continue;
      const bool is_newest = position.low == row_.newest();
      tokens_.push_back({position.low, pick, is_newest ? row_.newest_entry() : -1, !is_newest});
    }
  }

  // Of several entries with one position, the lowest is the hit.
  void find_hits() {
    is_hit_.assign(row_.buffer_size, false);
    for (int entry = 0; entry < row_.buffer_size; ++entry) {
      held_[entry] = row_.still_held(entry, held_[entry]);
      const auto known = token_at_.find(held_[entry]);
      if (known == token_at_.end() || !tokens_[known->second].is_miss) continue;
      tokens_[known->second].entry = entry;
      tokens_[known->second].is_miss = false;
      is_hit_[entry] = true;
    }
  }

  void restart_unless_permutation(std::int16_t* order) const {
    std::vector<bool> is_listed(row_.buffer_size);
    for (int rank = 0; rank < row_.buffer_size; ++rank) {
      if (order[rank] >= 0 && order[rank] < row_.buffer_size) is_listed[order[rank]] = true;
    }
    if (std::find(is_listed.begin(), is_listed.end(), false) == is_listed.end()) return;
    std::iota(order, order + row_.buffer_size, std::int16_t{0});
  }

  void evict() {
    std::int16_t* const order = params_.state.order[row_.line];
    restart_unless_permutation(order);
    std::int16_t* const hits =
        std::stable_partition(order, order + row_.buffer_size, [&](int entry) { return !is_hit_[entry]; });
    std::stable_partition(order, hits, [&](int entry) { return held_[entry] < 0; });
    std::int16_t* victim = order;
    for (Token& token : tokens_) {
      if (token.is_miss) token.entry = *victim++;
    }
    std::rotate(order, victim, hits);
  }

  void write_results() {
    for (Token& token : tokens_) {
      const int slot = params_.buffer_slots[row_.line][token.entry];
      const int source = params_.host_slot(params_.host_page(token.is_miss, row_.line, token.position), token.position);
      const bool is_there = params_.is_slot(slot) && (!token.is_miss || source >= 0);
      if (is_there) {
        token.slot = slot;
        token.source = source;
      }
      if (token.is_miss) held_[token.entry] = is_there ? token.position : -1;
    }
    for (int pick = 0; pick < params_.k; ++pick) {
      const Token token = token_of_pick_[pick] < 0 ? Token{} : tokens_[token_of_pick_[pick]];
      params_.out[index_][pick] = token.slot;
      params_.sources[index_][pick] = pick == token.first_pick ? token.source : -1;
    }
  }

  const PlanParams& params_;
  SwapRow row_;
  int index_;
  std::int32_t* held_;
  std::vector<Token> tokens_;              // the distinct picks, in the order of their first appearance
  std::unordered_map<int, int> token_at_;  // by position
  std::vector<int> token_of_pick_;
  std::vector<bool> is_hit_;  // by entry
};

Fault stale_line_fault(const PlanParams& params, const SwapRow& row, int index) {
  Sample sample;
  for (int entry = 0; entry < row.buffer_size; ++entry) {
    sample.offer(row, entry, row.still_held(entry, params.state.held[row.line][entry]));
  }
  if (sample.position < 0) return {};
  const int slot = params.buffer_slots[row.line][sample.entry];
  const int source = params.host_slot(params.host_page(true, row.line, sample.position), sample.position);
  if (!params.is_slot(slot) || source < 0) return {};
  const CachePair& caches = params.caches;
  const int bytes = std::min(caches.value_bytes, Sample::kMostBytes);
  if (std::memcmp(caches.to.values_of(slot), caches.from.values_of(source), bytes) == 0) return {};
  return {FaultKind::kStaleSwapLine, index, sample.position};
}

}  // namespace

void plan_swap(const PlanParams& params, const Context& context) {
  std::vector<SwapRow> rows(params.num_rows);
  std::unordered_set<int> taken_lines;
  for (int index = 0; index < params.num_rows; ++index) {
    const SwapRow row = params.row(index);
    if (taken_lines.insert(row.line).second) rows[index] = row;
    if (rows[index].line >= 0) stale_line_fault(params, row, index).raise("swap_in");
  }
  parallel_for(params.num_rows, context.num_threads, [&](std::int64_t task) {
    const auto index = static_cast<int>(task);
    if (rows[index].line >= 0) return RowPlanner(params, rows[index], index).run();
    std::fill_n(params.out[index], params.k, -1);
    std::fill_n(params.sources[index], params.k, -1);
  });
}

}  // namespace kvsieve::cpu

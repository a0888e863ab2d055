// Grouped-query attention on the CPU: a tile is a few of the heads of a row that read one key head.
#include <algorithm>
#include <limits>

#include "attention/cpu/tile_queue.h"
#include "attention/gqa/params.h"

namespace kvsieve::cpu {
namespace {

class PickedKeys final : public KeySource {
 public:
  explicit PickedKeys(const GqaParams& params) : params_(params) {}

  [[nodiscard]] int visible(const QueryTile& /*tile*/, int /*row*/) const override {
    return std::numeric_limits<int>::max();
  }

  [[nodiscard]] KeyBlock locate(const QueryTile& tile, int begin, int end) const override {
    const int head = tile.first_query % params_.num_heads / params_.heads_per_key;
    const RowPicks picks = params_.picks_of(tile.request, head);
    KeyBlock block;
    block.heads = {params_.is_fp8, params_.keys.scale(head), params_.values.scale(head)};
    for (int position = begin; position < end; ++position) {
      const PageAndOffset place = params_.resolved(params_.find(picks, position));
      if (place.page < 0) continue;
      const auto in = [&](const HeadCache& cache) { return cache.at(place.page, place.offset, head); };
      block.add({in(params_.keys), in(params_.values)}, params_.format, position, true);
    }
    return block;
  }

 private:
  const GqaParams& params_;
};

}  // namespace

void attend(const GqaParams& params, const Context& context) {
  const PickedKeys keys(params);
  TileQueue queue(params, keys, context);
  for (int row = 0; row < params.num_rows; ++row) {
    const int length = params.picks_of(row, 0).num_positions;
    for (int head = 0, count = 0; head < params.num_heads; head += count) {
      count = std::min(params.heads_per_key - head % params.heads_per_key, kTileQueries);
      queue.add({row, row * params.num_heads + head, count, length});
    }
  }
  queue.flush();
}

}  // namespace kvsieve::cpu

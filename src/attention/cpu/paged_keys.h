// The keys of dense attention: those in a request's pages.
#pragma once

#include "attention/cpu/key_source.h"
#include "attention/params.h"

namespace kvsieve::cpu {

class PagedKeys final : public KeySource {
 public:
  explicit PagedKeys(const AttentionParams& params) : params_(params) {}

  [[nodiscard]] int visible(const QueryTile& tile, int row) const override {
    return params_.visible(params_.request(tile.request), row);
  }

  [[nodiscard]] KeyBlock locate(const QueryTile& tile, int begin, int end) const override {
    const AttentionRequest request = params_.request(tile.request);
    const int seen_by_all = params_.visible(request, tile.first_query / params_.num_heads);
    KeyBlock block;
    for (int position = begin; position < end; ++position) {
      const RawIndex page = params_.page(request, position);
      if (!page.below(params_.num_pages)) continue;
      const Token token = token_at(params_.keys.latent, params_.keys.rope, page.low, params_.offset_in_page(position));
      block.add(token, params_.format, position, position < seen_by_all);
    }
    return block;
  }

 private:
  const AttentionParams& params_;
};

}  // namespace kvsieve::cpu

#include "prepare/mla/store_checks.h"

#include "formats/format_names.h"
#include "formats/token_checks.h"
#include "prepare/check_values.h"
#include "prepare/row_checks.h"

namespace kvsieve {
namespace {

int check_halves(Argument& cache, Size pages, Size page_size, int width, const Argument* source = nullptr) {
  const int num_slots = check_token_cache_shape(cache, pages, page_size, width, source);
  cache.contiguous_from(cache.tensor().rank - 1).disjoint_grid(width);
  return num_slots;
}

TokenTarget check_half_target(Argument& cache, const MlaInputs& inputs) {
  constexpr int kBytes = 2;
  const bool is_split = inputs.kpe_cache.given();
  if (is_split && !inputs.kpe.given()) fail(cache.call(), "kpe is missing, expected it since there is a cache for it");
  const int width = kLatentDim + (inputs.kpe.given() && !is_split ? kRopeDim : 0);
  cache.dtype({DType::kBFloat16, DType::kFloat16, DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  const int num_slots = check_halves(cache, "pages", "page_size", width);

  Argument rest = is_split ? cache.sibling("kpe_cache", inputs.kpe_cache).dtype({inputs.cache.dtype}) : cache;
  if (is_split) check_halves(rest, cache.size(0), cache.size(1), kRopeDim, &cache);
  const int rest_offset = is_split || num_slots == 0 ? 0 : kBytes * (width - kRopeDim);
  return {.parts = {.format = kHalfTokens,
                    .values = static_cast<std::uint8_t*>(inputs.cache.data),
                    .rest = static_cast<std::uint8_t*>(rest.tensor().data) + rest_offset,
                    .page_stride = kBytes * cache.stride(0),
                    .values_stride = kBytes * cache.stride(1),
                    .rest_stride = kBytes * rest.stride(1),
                    .page_size = static_cast<int>(cache.size(1)),
                    .num_slots = num_slots},
          .rest_page_stride = kBytes * rest.stride(0),
          .dtype = inputs.cache.dtype,
          .num_pages = static_cast<int>(cache.size(0))};
}

TokenTarget check_target(Argument cache, const MlaInputs& inputs) {
  if (!inputs.format && !is_packed(inputs.cache.dtype)) return check_half_target(cache, inputs);
  const PackedCache parts = check_packed_cache(cache, {inputs.format});
  if (!is_widened(parts.format) &&
      !TokenFormats::is(parts.format, []<class Format>(Format) { return PreparedToken<Format>; })) {
    const auto widths =
        TokenFormats::alternatives([]<PreparedToken Format>(Format) { return width_and_name<Format>(); });
    cache.fail_shape("a width of ", widths, "; store_mla_tokens takes others");
  }
  cache.disjoint_grid(cache.size(inputs.cache.rank - 1));
  check_rope_matches(cache, parts.format, "kpe", inputs.kpe);
  if (inputs.kpe_cache.given()) fail(cache.call(), "kpe_cache is given, expected none since cache is packed");
  return {.parts = parts, .rest_page_stride = parts.page_stride, .num_pages = static_cast<int>(cache.size(0))};
}

}  // namespace

void check_token_store(const Argument& rows, const Tensor& positions, const MlaInputs& inputs, TokenParams& params) {
  if (inputs.norm_weight.given()) {
    rows.sibling("norm.weight", inputs.norm_weight).floats().shape({kLatentDim}).contiguous_from(0);
    params.norm_weight = inputs.norm_weight.data;
    params.norm_dtype = inputs.norm_weight.dtype;
    params.eps = check_eps(rows.call(), inputs.eps);
  }
  params.rounding = inputs.rounding;
  params.target = check_target(rows.sibling("cache", inputs.cache), inputs);
  params.batch = check_placement(rows, placement_of(inputs), params.target.parts.page_size);
  params.rotation =
      check_rotation(rows, positions, "table", {.table = inputs.table, .interleaved = inputs.interleaved});
}

void check_store_values(const Argument& rows, const Tensor& positions, const MlaInputs& inputs,
                        const TokenParams& params, const Context& context, const Compressor* compressor,
                        int tokens_per_key) {
  const StoredRows stored{.rows = rows,
                          .placement = placement_of(inputs),
                          .batch = params.batch,
                          .num_pages = params.target.num_pages,
                          .page_size = params.target.parts.page_size,
                          .compressor = compressor,
                          .tokens_per_key = tokens_per_key};
  check_values(rows.call(), positions, params.rotation, &stored, context);
}

}  // namespace kvsieve

// prepare_mla: checks the arguments, then hands them to a back end.
#include "base/overlap.h"
#include "cuda/device.h"
#include "cuda/value_checks.h"
#include "formats/format_names.h"
#include "formats/token_checks.h"
#include "kvsieve/prepare.h"
#include "prepare/check_values.h"
#include "prepare/mla/params.h"
#include "prepare/row_checks.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "prepare_mla";

HeadValues check_queries(Argument& queries) {
  queries.contiguous_from(2);
  if (queries.on_cuda()) queries.aligned(kCudaVectorAlignment, 2);
  return head_values(queries);
}

RowValues check_tokens(const Argument& q_pe, const char* name, const Tensor& tensor, int width) {
  Argument values = q_pe.sibling(name, tensor).dtype({q_pe.tensor().dtype});
  values.shape_or_head({q_pe.size(0), width}, &q_pe).contiguous_from(tensor.rank - 1);
  return {static_cast<const char*>(tensor.data), values.stride(0) * values.element_bytes()};
}

int check_halves(Argument& cache, Size pages, Size page_size, int width, const Argument* source = nullptr) {
  const int num_slots = check_token_cache_shape(cache, pages, page_size, width, source);
  cache.contiguous_from(cache.tensor().rank - 1).disjoint_grid(width);
  return num_slots;
}

TokenTarget check_half_target(Argument& cache, const MlaInputs& inputs) {
  constexpr int kBytes = 2;
  const bool is_split = inputs.kpe_cache.given();
  if (is_split && !inputs.kpe.given()) fail(kCall, "kpe is missing, expected it since there is a cache for it");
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
  if (inputs.kpe_cache.given()) fail(kCall, "kpe_cache is given, expected none since cache is packed");
  return {.parts = parts, .rest_page_stride = parts.page_stride, .num_pages = static_cast<int>(cache.size(0))};
}

MlaParams check_arguments(const Tensor& positions, const MlaInputs& inputs, const Tensor& out) {
  MlaParams params;
  Argument q_pe = Argument(kCall, "q_pe", inputs.q_pe).floats().shape({"rows", "heads", kRopeDim});
  params.dtype = inputs.q_pe.dtype;
  params.num_queries = count_heads(q_pe);
  params.num_heads = static_cast<int>(q_pe.size(1));
  params.q_pe = check_queries(q_pe);
  Argument rotated =
      q_pe.sibling("out", out).dtype({params.dtype}).shape({q_pe.size(0), q_pe.size(1), kRopeDim}, &q_pe);
  params.out = check_queries(rotated.disjoint_grid(kRopeDim));

  params.latent = params.rope = check_tokens(q_pe, "ckv", inputs.ckv, kLatentDim);
  params.has_kpe = inputs.kpe.given();
  if (params.has_kpe) {
    params.rope = check_tokens(q_pe, "kpe", inputs.kpe, kRopeDim);
  } else if (params.num_queries > 0) {
    params.rope.data += std::ptrdiff_t{kLatentDim - kRopeDim} * q_pe.element_bytes();
  }
  if (inputs.norm_weight.given()) {
    q_pe.sibling("norm.weight", inputs.norm_weight).floats().shape({kLatentDim}).contiguous_from(0);
    params.norm_weight = inputs.norm_weight.data;
    params.norm_dtype = inputs.norm_weight.dtype;
    params.eps = check_eps(kCall, inputs.eps);
  }
  params.rounding = inputs.rounding;
  params.target = check_target(q_pe.sibling("cache", inputs.cache), inputs);
  params.batch = check_placement(q_pe, placement_of(inputs), params.target.parts.page_size);
  params.rotation =
      check_rotation(q_pe, positions, "table", {.table = inputs.table, .interleaved = inputs.interleaved});
  return params;
}

void check_tensors_apart(const Tensor& positions, const MlaInputs& inputs, const Tensor& out) {
  const Tensor none{};
  check_apart(kCall, {{"out", out}, {"cache", inputs.cache}, {"kpe_cache", inputs.kpe_cache}},
              {{"q_pe", is_same_view(out, inputs.q_pe) ? none : inputs.q_pe},
               {"ckv", inputs.ckv},
               {"kpe", inputs.kpe},
               {"positions", positions},
               {"block_table", inputs.block_table},
               {"q_indptr", inputs.q_indptr},
               {"table_rows", inputs.table_rows},
               {"slots", inputs.slots},
               {"norm.weight", inputs.norm_weight},
               {"table", inputs.table}});
}

}  // namespace

void prepare_mla(const Tensor& positions, const MlaInputs& inputs, const Tensor& out, const Context& context) {
  const MlaParams params = check_arguments(positions, inputs, out);
  check_tensors_apart(positions, inputs, out);
  const Backend backend = choose_backend(kCall, out.device);

  const CallScope scope(kCall, out.device, context);
  const bool checks_values = should_check_values(kCall, out.device, context);
  if (checks_values) {
    const StoredRows stored{.rows = Argument(kCall, "q_pe", inputs.q_pe),
                            .placement = placement_of(inputs),
                            .batch = params.batch,
                            .num_pages = params.target.num_pages,
                            .page_size = params.target.parts.page_size};
    check_values(kCall, positions, params.rotation, &stored, context);
  }
  if (params.num_queries == 0) return;
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::prepare_mla(params, context);
  }
  cpu::prepare_mla(kCall, params, context);
}

}  // namespace kvsieve

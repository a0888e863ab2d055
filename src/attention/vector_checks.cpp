#include "attention/vector_checks.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "formats/token_checks.h"

namespace kvsieve {
namespace {

Vectors<const std::uint16_t> check_halves(Argument& vectors) {
  check_layout(vectors, kCudaVectorAlignment);
  return vectors_of<const std::uint16_t>(vectors);
}

TokenCache check_half_cache(TokenFormat format, const Argument& q_nope, const Tensor& q_pe, Argument ckv,
                            const char* kpe_name, const Tensor& kpe) {
  if (kpe.given() != q_pe.given()) {
    fail(ckv.call(), "got ", q_pe.given() ? "q_pe" : kpe_name, " without ", q_pe.given() ? kpe_name : "q_pe",
         ", expected both or neither for a 16-bit cache");
  }
  const int num_slots = check_token_cache_shape(ckv, "pages", "page_size", latent_values(format));
  TokenCache tokens{check_halves(ckv), {}, static_cast<int>(ckv.size(1)), num_slots, format};
  if (kpe.given()) {
    Argument rope = q_nope.sibling(kpe_name, kpe).dtype({q_nope.tensor().dtype});
    check_token_cache_shape(rope, ckv.size(0), ckv.size(1), rope_values(format), &ckv);
    tokens.rest = check_halves(rope);
  }
  return tokens;
}

TokenCache check_fp8_cache(TokenFormat format, const Argument& q_nope, const Tensor& q_pe, Argument ckv,
                           const ToldFormat& told, const char* kpe_name, const Tensor& kpe) {
  const PackedCache cache = check_packed_cache(ckv, told);
  if (kpe.given()) fail(ckv.call(), kpe_name, " is given, expected none since ", ckv.name(), " is a packed cache");
  check_rope_matches(ckv, cache.format, "q_pe", q_pe);
  if (q_nope.tensor().dtype != DType::kBFloat16) {
    fail<TypeError>(ckv.call(), "q_nope has dtype ", name(q_nope.tensor().dtype), ", expected bfloat16 since ",
                    ckv.name(), " is a packed cache");
  }
  const auto part = [&](const std::uint8_t* data, std::int64_t stride) {
    return Vectors<const std::uint16_t>{reinterpret_cast<const std::uint16_t*>(data), cache.page_stride / 2,
                                        stride / 2};
  };
  if (cache.format != format && !(is_widened(cache.format) && is_widened(format))) {
    ckv.fail_shape("tokens in the format of ckv", is_widened(format) ? ", or in another of DeepSeek-V4.1's" : "");
  }
  return {part(cache.values, cache.values_stride), part(cache.rest, cache.rest_stride), cache.page_size,
          cache.num_slots, cache.format};
}

}  // namespace

void check_layout(Argument& vectors, int cuda_alignment) {
  const int last_dim = vectors.tensor().rank - 1;
  vectors.contiguous_from(last_dim);
  if (vectors.on_cuda()) vectors.aligned(cuda_alignment, last_dim);
}

void check_query_count(const Argument& source, std::int64_t rows, std::int64_t heads) {
  if (heads > kMaxQueries || rows > kMaxQueries / std::max<std::int64_t>(heads, 1)) {
    source.fail_shape("rows * heads of at most ", kMaxQueries);
  }
}

void check_queries(Argument& q_nope, const Tensor& q_pe, const Tensor& ckv, const ToldFormat& told,
                   QueryParams& params) {
  params.format = token_format_of({q_nope.call(), "ckv", ckv}, told).value_or(kHalfTokens);
  q_nope.dtype({DType::kBFloat16, DType::kFloat16}).shape({"rows", "heads", latent_values(params.format)});
  if (q_nope.size(1) < 1 || q_nope.size(1) > kMaxHeads) q_nope.fail_shape("1 to ", kMaxHeads, " heads");
  check_query_count(q_nope, q_nope.size(0), q_nope.size(1));
  params.num_rows = static_cast<int>(q_nope.size(0));
  params.num_heads = static_cast<int>(q_nope.size(1));
  params.dtype = q_nope.tensor().dtype;
  params.queries.latent = check_halves(q_nope);
  if (!q_pe.given()) return;

  Argument rope = q_nope.sibling("q_pe", q_pe).dtype({params.dtype});
  params.queries.rope = check_halves(rope.shape({q_nope.size(0), q_nope.size(1), rope_values(params.format)}, &q_nope));
}

Argument check_cache_dtype(const Argument& q_nope, const char* name, const Tensor& ckv) {
  return q_nope.sibling(name, ckv).dtype({q_nope.tensor().dtype, DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
}

TokenCache check_cache(TokenFormat format, const Argument& q_nope, const Tensor& q_pe, const Argument& ckv,
                       const ToldFormat& told, const char* kpe_name, const Tensor& kpe) {
  if (!told.format && !is_packed(ckv.tensor().dtype)) return check_half_cache(format, q_nope, q_pe, ckv, kpe_name, kpe);
  return check_fp8_cache(format, q_nope, q_pe, ckv, told, kpe_name, kpe);
}

float lse_unit(bool natural_lse) { return natural_lse ? std::numbers::ln2_v<float> : 1.0F; }

float check_scale(const char* call, double sm_scale) {
  const auto scale_log2 = static_cast<float>(sm_scale * std::numbers::log2e);
  if (!std::isnormal(scale_log2) || scale_log2 < 0) {
    fail(call, "sm_scale is ", sm_scale, ", expected a positive and finite number within the range of float32");
  }
  return scale_log2;
}

Argument check_out(const Argument& source, const Tensor& tensor, int rows, int heads, int dim, int cuda_alignment) {
  Argument out = source.sibling("out", tensor).dtype({source.tensor().dtype}).shape({rows, heads, dim}, &source);
  check_layout(out, cuda_alignment);
  return out.disjoint_grid(dim);
}

Vectors<float> check_statistic(const Argument& source, const char* name, const Tensor& tensor, int rows, int heads) {
  Argument values = source.sibling(name, tensor).dtype({DType::kFloat32});
  return vectors_of<float>(values.shape({rows, heads}, &source).disjoint_grid(1));
}

void check_results(const Argument& q_nope, const AttentionOutputs& outputs, QueryParams& params) {
  params.out = vectors_of<std::uint16_t>(
      check_out(q_nope, outputs.out, params.num_rows, params.num_heads, params.out_dim(), kCudaVectorAlignment));
  params.lse = check_statistic(q_nope, "lse", outputs.lse, params.num_rows, params.num_heads);
}

}  // namespace kvsieve

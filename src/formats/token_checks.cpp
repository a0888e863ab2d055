#include "formats/token_checks.h"

#include <algorithm>

#include "kvsieve/limits.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve {

int check_token_cache_shape(Argument& cache, Size pages, Size page_size, int width, const Argument* source) {
  if (cache.tensor().rank == 4) {
    cache.shape({pages, page_size, 1, width}, source);
  } else {
    cache.shape({pages, page_size, width}, source);
  }
  if (cache.size(1) < 1) cache.fail_shape("a page size of at least 1");
  if (std::max<std::int64_t>(cache.size(0), 1) > kMaxSlots / cache.size(1)) {
    cache.fail_shape("at most ", kMaxSlots, " slots");
  }
  return static_cast<int>(cache.size(0) * cache.size(1));
}

bool is_packed(DType dtype) { return dtype == DType::kUInt8 || dtype == DType::kInt8 || dtype == DType::kFloat8E4M3; }

PackedCache check_packed_cache(Argument& cache) {
  cache.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  const int last_dim = cache.tensor().rank - 1;
  const std::int64_t token_bytes = last_dim >= 2 ? cache.size(last_dim) : 0;
  if (token_bytes != V32Token::kBytes && token_bytes != V4Token::kBytes) {
    cache.fail_shape("[pages, page_size, 1, n] or [pages, page_size, n], where n is ", V32Token::kBytes,
                     " for V3.2 or ", V4Token::kBytes, " for V4");
  }
  const int num_slots = check_token_cache_shape(cache, "pages", "page_size", static_cast<int>(token_bytes));

  // V4's shape only counts a page's bytes, so there is no stride between its tokens to choose.
  const bool is_v4 = token_bytes == V4Token::kBytes;
  const int first_dense_dim = is_v4 ? 1 : last_dim;
  cache.contiguous_from(first_dense_dim).aligned(cache.on_cuda() ? kCudaVectorAlignment : 2, first_dense_dim);

  auto* const data = static_cast<std::uint8_t*>(cache.tensor().data);
  const std::int64_t rest_offset = is_v4 ? cache.size(1) * V4Token::kValueBytes : V32Token::kScalesOffset;
  return {.format = is_v4 ? TokenFormat::kV4 : TokenFormat::kV32,
          .values = data,
          .rest = num_slots > 0 ? data + rest_offset : data,
          .page_stride = cache.stride(0),
          .values_stride = is_v4 ? V4Token::kValueBytes : cache.stride(1),
          .rest_stride = is_v4 ? V4Token::kScaleBytes : cache.stride(1),
          .page_size = static_cast<int>(cache.size(1)),
          .num_slots = num_slots};
}

void check_rope_matches(const Argument& cache, TokenFormat format, const char* rope_name, const Tensor& rope) {
  if (format == TokenFormat::kV32 && !rope.given()) {
    fail(cache.call(), rope_name, " is missing, expected it since ", cache.name(), " holds V3.2's tokens of ",
         kLatentDim, " + ", kRopeDim, " values");
  }
  if (format == TokenFormat::kV4 && rope.given()) {
    fail(cache.call(), rope_name, " is given, expected none since ", cache.name(), " holds V4's tokens of ", kLatentDim,
         " values");
  }
}

Tensor mla_cache_view(std::int64_t num_pages, std::int64_t page_size, MlaCacheFormat format) {
  const char* const call = "new_mla_cache";
  const int tokens = check_range(call, "page_size", page_size, 1, kMaxSlots);
  check_range(call, "num_pages", num_pages, 0, kMaxSlots / tokens);
  const bool is_v4 = format == MlaCacheFormat::kV4;
  Tensor view =
      contiguous(nullptr, DType::kUInt8, {num_pages, page_size, 1, is_v4 ? V4Token::kBytes : V32Token::kBytes});
  if (is_v4) view.strides[0] = round_up<std::int64_t>(view.strides[0], V4Token::kValueBytes);
  return view;
}

}  // namespace kvsieve

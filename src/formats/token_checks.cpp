#include "formats/token_checks.h"

#include <algorithm>

#include "formats/format_names.h"
#include "kvsieve/limits.h"
#include "kvsieve/mla_cache.h"

namespace kvsieve {
namespace {

template <class Format>
bool fits(const Tensor& cache) {
  return (cache.rank == 3 || cache.rank == 4) && Format::kIsPacked == is_packed(cache.dtype) &&
         Format::kWidth == cache.shape[cache.rank - 1];
}

template <class Format>
concept ToldByWidth = TokenFormats::count([]<class Other>(Other) {
                        return Other::kIsPacked == Format::kIsPacked && Other::kWidth == Format::kWidth;
                      }) == 1;

[[noreturn]] void refuse_to_guess(const Argument& cache, const char* keyword) {
  std::string names;
  TokenFormats::for_each([&]<PackedToken Format>(Format) {
    if (fits<Format>(cache.tensor())) names += (names.empty() ? "'" : " or '") + argument_name<Format>() + "'";
  });
  const std::int64_t width = cache.size(cache.tensor().rank - 1);
  if (keyword == nullptr) {
    fail(cache.call(), cache.name(), " has ", width, " bytes a token, expected a width that tells the format: only ",
         "sparse_mla_attention reads ", names);
  }
  fail(cache.call(), keyword, " is missing, expected ", names, " since the ", width, " bytes of a token in ",
       cache.name(), " do not tell its format");
}

}  // namespace

int check_token_cache_shape(Argument& cache, Size pages, Size page_size, int width, const Argument* source) {
  cache.shape_or_head({pages, page_size, width}, source);
  if (cache.size(1) < 1) cache.fail_shape("a page size of at least 1");
  if (std::max<std::int64_t>(cache.size(0), 1) > kMaxSlots / cache.size(1)) {
    cache.fail_shape("at most ", kMaxSlots, " slots");
  }
  return static_cast<int>(cache.size(0) * cache.size(1));
}

bool is_packed(DType dtype) { return dtype == DType::kUInt8 || dtype == DType::kInt8 || dtype == DType::kFloat8E4M3; }

std::optional<TokenFormat> token_format_of(const Argument& cache, const ToldFormat& told) {
  if (told.format) {
    const TokenFormat format = public_format<TokenFormats>(cache.call(), *told.format);
    TokenFormats::with(format, [&]<PackedToken Format>(Format) {
      if (fits<Format>(Argument(cache).dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3}).tensor())) return;
      cache.fail_shape("a packed cache of ", Format::kBytes, " bytes a token, since ", told.keyword, " is '",
                       argument_name<Format>(), "'");
    });
    return format;
  }
  return TokenFormats::find([&]<class Format>(Format) {
    if (!ToldByWidth<Format> && fits<Format>(cache.tensor())) refuse_to_guess(cache, told.keyword);
    return fits<Format>(cache.tensor());
  });
}

PackedCache check_packed_cache(Argument& cache, const ToldFormat& told) {
  cache.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  const auto format = token_format_of(cache, told);
  if (!format) {
    const auto widths = TokenFormats::alternatives([]<PackedToken Format>(Format)
                                                     requires ToldByWidth<Format>
                                                   { return width_and_name<Format>(); });
    cache.fail_shape("[pages, page_size, 1, n] or [pages, page_size, n], where n is ", widths,
                     told.keyword != nullptr ? ", unless the format is named" : "");
  }
  const int last_dim = cache.tensor().rank - 1;
  const std::int64_t width = cache.size(last_dim);
  const int num_slots = check_token_cache_shape(cache, "pages", "page_size", static_cast<int>(width));
  const int value_bytes = TokenFormats::get(*format, []<class Format>(Format) { return Format::kValueBytes; });

  // With the rest apart, the shape only counts a page's bytes, so there is no stride between its tokens to choose.
  const bool is_apart = TokenFormats::is(*format, []<class Format>(Format) { return Format::kRestIsApart; });
  const int first_dense_dim = is_apart ? 1 : last_dim;
  cache.contiguous_from(first_dense_dim).aligned(cache.on_cuda() ? kCudaVectorAlignment : 2, first_dense_dim);

  auto* const data = static_cast<std::uint8_t*>(cache.tensor().data);
  return {.format = *format,
          .values = data,
          .rest = num_slots > 0 ? data + (is_apart ? cache.size(1) : 1) * value_bytes : data,
          .page_stride = cache.stride(0),
          .values_stride = is_apart ? value_bytes : cache.stride(1),
          .rest_stride = is_apart ? width - value_bytes : cache.stride(1),
          .page_size = static_cast<int>(cache.size(1)),
          .num_slots = num_slots};
}

void check_rope_matches(const Argument& cache, TokenFormat format, const char* rope_name, const Tensor& rope) {
  TokenFormats::with(format, [&]<PackedToken Format>(Format) {
    if (Format::kHasRope && !rope.given()) {
      fail(cache.call(), rope_name, " is missing, expected it since ", cache.name(), " holds ", Format::kName,
           "'s tokens of ", Format::kLatentValues, " + ", Format::kRopeValues, " values");
    }
    if (!Format::kHasRope && rope.given()) {
      fail(cache.call(), rope_name, " is given, expected none since ", cache.name(), " holds ", Format::kName,
           "'s tokens of ", Format::kLatentValues, " values");
    }
  });
}

Tensor mla_cache_view(std::int64_t num_pages, std::int64_t page_size, MlaCacheFormat format) {
  const char* const call = "new_mla_cache";
  const int tokens = check_range(call, "page_size", page_size, 1, kMaxSlots);
  check_range(call, "num_pages", num_pages, 0, kMaxSlots / tokens);
  Tensor view;
  TokenFormats::with(public_format<TokenFormats>(call, format), [&]<PackedToken Format>(Format) {
    view = contiguous(nullptr, DType::kUInt8, {num_pages, page_size, 1, Format::kBytes});
    view.strides[0] = round_up<std::int64_t>(view.strides[0], Format::kPageMultiple);
  });
  return view;
}

}  // namespace kvsieve

#include "formats/cache_checks.h"

#include <bit>

#include "formats/format_names.h"
#include "kvsieve/limits.h"

namespace kvsieve {
namespace {

constexpr int kMinPreshuffledPageSize = 16;

bool is_page_size(std::int64_t keys) {
  return keys >= 1 && keys <= kMaxPageSize && std::has_single_bit(static_cast<unsigned>(keys));
}

void check_slot_count(const Argument& cache, std::int64_t page_size) {
  if (!is_page_size(page_size)) {
    cache.fail_shape("a page size that is a power of two from 1 to ", kMaxPageSize, ", not ", page_size);
  }
  if (cache.size(0) > kMaxSlots / page_size) cache.fail_shape("at most ", kMaxSlots, " slots in all");
}

bool has_unscaled_dim(const Tensor& keys) {
  return keys.rank > 0 && (keys.shape[keys.rank - 1] == 128 || keys.shape[keys.rank - 1] == 256);
}

// `noun` names what the first dimension counts.
AnyCache unscaled_pages(Argument& keys, std::int64_t page_size, const char* noun) {
  const Tensor& tensor = keys.tensor();
  const std::int64_t dim = keys.size(tensor.rank - 1);
  check_slot_count(keys, page_size);
  keys.contiguous_from(1).disjoint(noun, page_size * dim);
  if (keys.on_cuda()) keys.aligned(kChunkBytes, 1);
  return {{.data = static_cast<std::uint8_t*>(tensor.data),
           .page_stride_bytes = keys.stride(0, page_size * dim) * keys.element_bytes(),
           .num_pages = static_cast<int>(keys.size(0)),
           .page_shift = std::countr_zero(static_cast<unsigned>(page_size))},
          {static_cast<std::int16_t>(dim), tensor.dtype == DType::kBFloat16}};
}

// The width of a page tells its format, as no power of two times one key size is a multiple of another.
KeyFormat format_of(const Argument& cache) {
  const int rank = cache.tensor().rank;
  const auto format = KeyFormats::find([&]<StoredKey Format>(Format) {
    static_assert(KeyFormats::count([]<class Other>(Other) {
                    return Other::kIsStored && kMaxPageSize * Other::kBytes % Format::kBytes == 0;
                  }) == 1);
    if (rank == 2) return cache.size(1) % Format::kBytes == 0;
    return (rank == 3 || (rank == 4 && cache.size(2) == 1)) && cache.size(rank - 1) == Format::kBytes;
  });
  if (format) return *format;
  cache.fail_shape("[pages, page_size, 1, n], [pages, page_size, n] or [pages, page_size * n], where n is ",
                   KeyFormats::alternatives([]<StoredKey Format>(Format) { return width_and_name<Format>(); }));
}

}  // namespace

PagedCache check_cache(Argument cache, CacheLayout layout) {
  cache.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  const KeyFormat format = format_of(cache);
  const std::int64_t page_size = cache.tensor().rank == 2 ? cache.size(1) / key_bytes(format) : cache.size(1);
  check_slot_count(cache, page_size);
  const bool preshuffled = layout == CacheLayout::kPreshuffled;
  if (preshuffled && (code_bits(format) != 8 || page_size < kMinPreshuffledPageSize)) {
    cache.fail_shape("pages of at least ", kMinPreshuffledPageSize, " FP8 keys for the preshuffled layout");
  }

  const std::int64_t page_bytes = page_size * key_bytes(format);
  cache.contiguous_from(1).disjoint("pages", page_bytes).aligned(alignof(float), 1);
  auto* data = static_cast<std::uint8_t*>(cache.tensor().data);
  return {.data = data,
          .page_stride_bytes = cache.stride(0, page_bytes),
          .num_pages = static_cast<int>(cache.size(0)),
          .page_shift = std::countr_zero(static_cast<unsigned>(page_size)),
          .scales = data != nullptr ? data + page_size * value_bytes(format) : nullptr,
          .scales_stride_bytes = cache.stride(0, page_bytes),
          .format = format,
          .preshuffled = preshuffled};
}

bool is_unscaled_cache(const Tensor& cache) {
  if (cache.dtype == DType::kFloat8E4M3) return cache.rank > 2 && has_unscaled_dim(cache);
  return cache.dtype != DType::kUInt8 && cache.dtype != DType::kInt8;
}

AnyCache check_any_cache(Argument cache, CacheLayout layout) {
  if (!is_unscaled_cache(cache.tensor())) return {check_cache(cache, layout), {}};
  cache.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16});  // the error names all four
  const int rank = cache.tensor().rank;
  if ((rank != 3 && (rank != 4 || cache.size(2) != 1)) || !has_unscaled_dim(cache.tensor())) {
    cache.fail_shape(
        "[pages, page_size, n] or [pages, page_size, 1, n], where n is 128 or 256 for keys without scales");
  }
  if (layout != CacheLayout::kPlain)
    fail(cache.call(), "layout is preshuffled, expected plain for keys without scales");
  return unscaled_pages(cache, cache.size(1), "pages");
}

AnyCache check_unscaled_flat_keys(Argument keys) {
  keys.dtype({DType::kFloat8E4M3, DType::kBFloat16});
  if (keys.tensor().rank != 2 || !has_unscaled_dim(keys.tensor()))
    keys.fail_shape("[n, 128] or [n, 256] without scales");
  return unscaled_pages(keys, 1, "keys");
}

Argument& check_value_dtype(Argument& values, KeyFormat format) {
  const DType dtype = KeyFormats::get(format, []<class Format>(Format) { return Format::Code::kDType; });
  return dtype == DType::kUInt8 ? values.dtype({DType::kInt8, dtype}) : values.dtype({dtype});
}

PagedCache check_flat_keys(Argument keys, Argument scales, KeyFormat format) {
  const int bytes = value_bytes(format);
  check_value_dtype(keys, format).shape({"n", bytes});
  if (keys.size(0) > kMaxSlots) keys.fail_shape("at most ", kMaxSlots, " keys");
  keys.contiguous_from(1).disjoint("keys", bytes).aligned(alignof(float), 1);
  scales.dtype({has_block_scales(format) ? DType::kInt32 : DType::kFloat32}).shape_or_column({keys.size(0)}, &keys);
  return {.data = static_cast<std::uint8_t*>(keys.tensor().data),
          .page_stride_bytes = keys.stride(0, bytes),
          .num_pages = static_cast<int>(keys.size(0)),
          .scales = static_cast<std::uint8_t*>(scales.tensor().data),
          .scales_stride_bytes = scales.stride(0, 1) * kScaleBytes,
          .format = format};
}

int check_page_shift(const char* call, std::int64_t page_size) {
  if (!is_page_size(page_size)) {
    fail(call, "page_size is ", page_size, ", expected a power of two from 1 to ", kMaxPageSize);
  }
  return std::countr_zero(static_cast<unsigned>(page_size));
}

std::array<std::int64_t, 4> cache_shape(std::int64_t num_pages, std::int64_t page_size, CacheFormat format) {
  check_range("new_cache", "num_pages", num_pages, 0, kMaxSlots >> check_page_shift("new_cache", page_size));
  return {num_pages, page_size, 1, key_bytes(public_format<KeyFormats>("new_cache", format))};
}

}  // namespace kvsieve

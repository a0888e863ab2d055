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

AnyCache check_any_cache(Argument cache, CacheLayout layout) {
  cache.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3, DType::kBFloat16});
  const Tensor& tensor = cache.tensor();
  const std::int64_t dim = tensor.rank > 2 ? cache.size(tensor.rank - 1) : 0;
  const bool has_key_dim = dim == 128 || dim == 256;
  const bool is_bfloat16 = tensor.dtype == DType::kBFloat16;
  if (!is_bfloat16 && (tensor.dtype != DType::kFloat8E4M3 || !has_key_dim)) return {check_cache(cache, layout), {}};

  if (!has_key_dim || tensor.rank > 4 || (tensor.rank == 4 && cache.size(2) != 1)) {
    cache.fail_shape(
        "[pages, page_size, n] or [pages, page_size, 1, n], where n is 128 or 256 for keys without scales");
  }
  const std::int64_t page_size = cache.size(1);
  check_slot_count(cache, page_size);
  if (layout != CacheLayout::kPlain)
    fail(cache.call(), "layout is preshuffled, expected plain for keys without scales");
  cache.contiguous_from(1).disjoint("pages", page_size * dim);
  if (cache.on_cuda()) cache.aligned(kChunkBytes, 1);
  return {{.data = static_cast<std::uint8_t*>(tensor.data),
           .page_stride_bytes = cache.stride(0, page_size * dim) * cache.element_bytes(),
           .num_pages = static_cast<int>(cache.size(0)),
           .page_shift = std::countr_zero(static_cast<unsigned>(page_size))},
          {static_cast<std::int16_t>(dim), is_bfloat16}};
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

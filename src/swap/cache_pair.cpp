#include "swap/cache_pair.h"

#include "cuda/device.h"
#include "formats/token_checks.h"
#include "swap/backends.h"

namespace kvsieve {
namespace {

constexpr int kMaxTokenValues = 1 << 16;

int last_dim(const Argument& cache) { return cache.tensor().rank - 1; }
std::int64_t width(const Argument& cache) { return cache.size(last_dim(cache)); }

PackedCache check_half_cache(Argument& cache) {
  if (last_dim(cache) < 2 || width(cache) < 1 || width(cache) > kMaxTokenValues) {
    cache.fail_shape("[pages, page_size, 1, n] or [pages, page_size, n], where n is 1 to ", kMaxTokenValues);
  }
  const int num_slots = check_token_cache_shape(cache, "pages", "page_size", static_cast<int>(width(cache)));
  cache.contiguous_from(last_dim(cache));
  auto* const data = static_cast<std::uint8_t*>(cache.tensor().data);
  return {.format = kHalfTokens,
          .values = data,
          .rest = data,
          .page_stride = 2 * cache.stride(0),
          .values_stride = 2 * cache.stride(1),
          .page_size = static_cast<int>(cache.size(1)),
          .num_slots = num_slots};
}

// Of a token, those that do not follow its values. A 16-bit cache is taken as it is, whatever its width.
int bytes_apart(TokenFormat format) {
  return TokenFormats::get(format, []<class Format>(Format) { return Format::kRestIsApart ? Format::kScaleBytes : 0; });
}

// A kernel moves 16 bytes at a time, in host memory too.
void check_vectors(Argument& cache, TokenFormat format) {
  constexpr int kHalves = kCudaVectorAlignment / 2;
  if (format == kHalfTokens && width(cache) % kHalves != 0) {
    cache.fail_shape("a multiple of ", kHalves, " values in a token");
  }
  cache.aligned(kCudaVectorAlignment, bytes_apart(format) > 0 ? 1 : 2);
}

void map_to_device(const Argument& cache, PackedCache& tokens) {
  if constexpr (kWithCuda) {
    const std::int64_t extent =
        (cache.size(0) - 1) * cache.stride(0) + (cache.size(1) - 1) * cache.stride(1) + width(cache);
    std::uint8_t* const mapped = gpu::mapped_address(tokens.values, extent * cache.element_bytes());
    if (mapped == nullptr) {
      fail(cache.call(), cache.name(), " is in pageable host memory, expected pinned memory that the GPU can reach");
    }
    tokens.rest = mapped + (tokens.rest - tokens.values);
    tokens.values = mapped;
  }
}

PackedCache check_cache(Argument& cache, const ToldFormat& told, Device device) {
  if (cache.on_cuda() && cache.tensor().device != device) {
    fail(cache.call(), cache.name(), " is on device ", to_string(cache.tensor().device), ", expected ",
         device.type == DeviceType::kCuda ? "pinned host memory or " : "", to_string(device), ", where the call runs");
  }
  PackedCache tokens =
      told.format || is_packed(cache.tensor().dtype) ? check_packed_cache(cache, told) : check_half_cache(cache);
  cache.disjoint_grid(width(cache));
  if (device.type == DeviceType::kCuda) {
    check_vectors(cache, tokens.format);
    if (!cache.on_cuda() && !cache.empty()) map_to_device(cache, tokens);
  }
  return tokens;
}

}  // namespace

CachePair check_cache_pair(Argument to, Argument from, std::optional<MlaCacheFormat> format, Device device) {
  to.dtype({DType::kBFloat16, DType::kFloat16, DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  CachePair pair;
  pair.to = check_cache(to, {format}, device);
  if (pair.to.format == kHalfTokens) {
    from.dtype({to.tensor().dtype});
  } else {
    from.dtype({DType::kUInt8, DType::kInt8, DType::kFloat8E4M3});
  }
  check_token_cache_shape(from, "pages", "page_size", static_cast<int>(width(to)), &to);
  pair.from = check_cache(from, {format}, device);
  pair.rest_bytes = bytes_apart(pair.to.format);
  pair.value_bytes = static_cast<int>(width(to)) * to.element_bytes() - pair.rest_bytes;
  return pair;
}

}  // namespace kvsieve

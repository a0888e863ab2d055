// read_pages: checks the arguments, then hands them to a back end.
#include "cache/read_pages.h"
#include "base/checks.h"
#include "cuda/device.h"
#include "formats/cache_checks.h"
#include "kvsieve/cache.h"
#include "kvsieve/limits.h"

namespace kvsieve {
namespace {

constexpr const char* kCall = "read_pages";

// A bulk copy moves multiples of 16 bytes, which a page is from 4 keys on.
constexpr int kCopyAlignment = 16;
constexpr int kMinCudaPageSize = 4;

}  // namespace

void read_pages(const Tensor& cache, const Tensor& page_ids, const Context& context) {
  Argument pool(kCall, "cache", cache);
  const PagedCache pages = check_cache(pool);
  if (pool.on_cuda()) {
    if (pages.page_size() < kMinCudaPageSize) pool.fail_shape("pages of at least ", kMinCudaPageSize, " keys on CUDA");
    pool.aligned(kCopyAlignment, 1);
  }
  const Argument ids = pool.sibling("page_ids", page_ids).dtype({DType::kInt32}).shape({"n"}).contiguous_from(0);
  const int count = check_range(kCall, "the number of page_ids", ids.size(0), 0, kMaxRows);
  const Backend backend = choose_backend(kCall, cache.device);
  if (count == 0) return;

  const CallScope scope(kCall, cache.device, context);
  const auto* const id_data = static_cast<const std::int32_t*>(page_ids.data);
  if constexpr (kWithCuda) {
    if (backend != Backend::kCpu) return gpu::read_pages(pages, id_data, count, context);
  }
  cpu::read_pages(pages, id_data, count, context);
}

}  // namespace kvsieve

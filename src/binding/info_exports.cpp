// The facts about this build, and the limits, that Python reads.
#include <sstream>

#include "binding/ffi.h"
#include "formats/key_formats.h"
#include "formats/token_formats.h"
#include "kvsieve/errors.h"
#include "kvsieve/info.h"
#include "kvsieve/limits.h"

namespace kvsieve::ffi {
namespace {

TVMFFIAny check_errors(Arguments& /*arguments*/) {
  kvsieve::check_errors();
  return none();
}

TVMFFIAny backend(Arguments& arguments) { return to_any(backend_name(arguments.device())); }
TVMFFIAny version(Arguments& /*arguments*/) { return to_any(build_info().version); }
TVMFFIAny cuda_version(Arguments& /*arguments*/) { return to_any(build_info().cuda_version); }
TVMFFIAny cpu_simd(Arguments& /*arguments*/) { return to_any(cpu_simd_name()); }
TVMFFIAny max_rows(Arguments& /*arguments*/) { return to_any(kMaxRows); }
TVMFFIAny max_requests(Arguments& /*arguments*/) { return to_any(kMaxRequests); }
TVMFFIAny max_k(Arguments& /*arguments*/) { return to_any(kMaxK); }
TVMFFIAny max_block_size(Arguments& /*arguments*/) { return to_any(kMaxBlockSize); }
TVMFFIAny max_queries(Arguments& /*arguments*/) { return to_any(kMaxQueries); }
TVMFFIAny max_merge_dim(Arguments& /*arguments*/) { return to_any(kMaxMergeDim); }
TVMFFIAny latent_dim(Arguments& /*arguments*/) { return to_any(kLatentDim); }
TVMFFIAny rope_dim(Arguments& /*arguments*/) { return to_any(kRopeDim); }

// A line "<name> <bytes>" for each format.
TVMFFIAny key_formats(Arguments& /*arguments*/) {
  std::ostringstream lines;
  KeyFormats::for_each([&]<StoredKey Format>(Format) { lines << Format::kName << ' ' << Format::kBytes << '\n'; });
  return to_any(lines.str());
}

// A line "<name> <bytes> <page multiple> <values>" for each format.
TVMFFIAny token_formats(Arguments& /*arguments*/) {
  std::ostringstream lines;
  TokenFormats::for_each([&]<PackedToken Format>(Format) {
    lines << Format::kName << ' ' << Format::kBytes << ' ' << Format::kPageMultiple << ' ' << Format::kValues << '\n';
  });
  return to_any(lines.str());
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(check_errors)
KVSIEVE_FFI_EXPORT(backend)
KVSIEVE_FFI_EXPORT(version)
KVSIEVE_FFI_EXPORT(cuda_version)
KVSIEVE_FFI_EXPORT(cpu_simd)
KVSIEVE_FFI_EXPORT(max_rows)
KVSIEVE_FFI_EXPORT(max_requests)
KVSIEVE_FFI_EXPORT(max_k)
KVSIEVE_FFI_EXPORT(max_block_size)
KVSIEVE_FFI_EXPORT(max_queries)
KVSIEVE_FFI_EXPORT(max_merge_dim)
KVSIEVE_FFI_EXPORT(latent_dim)
KVSIEVE_FFI_EXPORT(rope_dim)
KVSIEVE_FFI_EXPORT(key_formats)
KVSIEVE_FFI_EXPORT(token_formats)

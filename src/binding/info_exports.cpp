// The facts about this build, and the limits, that Python reads.
#include <sstream>

#include "binding/ffi.h"
#include "formats/format_names.h"
#include "formats/key_formats.h"
#include "formats/token_formats.h"
#include "kvsieve/errors.h"
#include "kvsieve/info.h"
#include "kvsieve/limits.h"

namespace kvsieve::ffi {
namespace {

PyObject* check_errors(Arguments& /*arguments*/) {
  kvsieve::check_errors();
  return none();
}

PyObject* backend(Arguments& arguments) { return to_python(backend_name(arguments.device())); }
PyObject* version(Arguments& /*arguments*/) { return to_python(build_info().version); }
PyObject* cuda_version(Arguments& /*arguments*/) { return to_python(build_info().cuda_version); }
PyObject* architectures(Arguments& /*arguments*/) { return to_python(build_info().architectures); }
PyObject* why_no_cuda(Arguments& /*arguments*/) { return to_python(build_info().why_no_cuda); }
PyObject* cpu_simd(Arguments& /*arguments*/) { return to_python(cpu_simd_name()); }
PyObject* max_rows(Arguments& /*arguments*/) { return to_python(kMaxRows); }
PyObject* max_requests(Arguments& /*arguments*/) { return to_python(kMaxRequests); }
PyObject* max_k(Arguments& /*arguments*/) { return to_python(kMaxK); }
PyObject* max_block_size(Arguments& /*arguments*/) { return to_python(kMaxBlockSize); }
PyObject* max_queries(Arguments& /*arguments*/) { return to_python(kMaxQueries); }
PyObject* max_merge_dim(Arguments& /*arguments*/) { return to_python(kMaxMergeDim); }
PyObject* latent_dim(Arguments& /*arguments*/) { return to_python(kLatentDim); }
PyObject* rope_dim(Arguments& /*arguments*/) { return to_python(kRopeDim); }

// A line "<name> <bytes>" for each format.
PyObject* key_formats(Arguments& /*arguments*/) {
  std::ostringstream lines;
  KeyFormats::for_each(
      [&]<StoredKey Format>(Format) { lines << argument_name<Format>() << ' ' << Format::kBytes << '\n'; });
  return to_python(lines.str());
}

// A line "<name> <bytes> <page multiple> <values>" for each format.
PyObject* token_formats(Arguments& /*arguments*/) {
  std::ostringstream lines;
  TokenFormats::for_each([&]<PackedToken Format>(Format) {
    lines << argument_name<Format>() << ' ' << Format::kBytes << ' ' << Format::kPageMultiple << ' ' << Format::kValues
          << '\n';
  });
  return to_python(lines.str());
}

}  // namespace
}  // namespace kvsieve::ffi

KVSIEVE_FFI_EXPORT(check_errors)
KVSIEVE_FFI_EXPORT(backend)
KVSIEVE_FFI_EXPORT(version)
KVSIEVE_FFI_EXPORT(cuda_version)
KVSIEVE_FFI_EXPORT(architectures)
KVSIEVE_FFI_EXPORT(why_no_cuda)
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

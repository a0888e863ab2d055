// The checked arguments of prepare_mla, and the back ends that take them.
#pragma once

#include <cstdint>
#include <type_traits>

#include "formats/packed_cache.h"
#include "prepare/params.h"

namespace kvsieve {

// The packed tokens that it writes beside the widened ones: the values that RoPE turns stay in bfloat16, and the others
// become E4M3.
template <class Format>
concept PreparedToken = std::is_same_v<typename Format::Code, E4m3> && Format::kLatentValues == kLatentDim &&
                        Format::kPlainValues == kRopeDim;

// Rows of adjacent floats.
struct RowValues {
  const char* data = nullptr;
  std::int64_t row_bytes = 0;

  [[nodiscard]] KVSIEVE_HOST_DEVICE const char* at(int row) const { return data + row * row_bytes; }
};

// Where tokens go. In 16 bits, `parts.rest` holds the values that RoPE has turned.
struct TokenTarget {
  PackedCache parts;
  std::int64_t rest_page_stride = 0;
  DType dtype = DType::kBFloat16;  // of the values that keep 16 bits
  int num_pages = 0;
};

// What it takes to store tokens.
struct TokenParams {
  DType dtype = DType::kFloat32;  // of the tokens
  RotationParams rotation;
  KeyPaging batch;
  RowValues latent;
  RowValues rope;  // without kpe, the last of the latent values
  bool has_kpe = false;
  const void* norm_weight = nullptr;  // null without a norm
  DType norm_dtype = DType::kFloat32;
  float eps = 0;
  ScaleRounding rounding = ScaleRounding::kNone;
  TokenTarget target;

  std::uint64_t* fault_address = nullptr;  // on a GPU
};

// The queries and `out` have the tokens' dtype.
struct MlaParams : TokenParams {
  int num_queries = 0;  // rows times heads
  Divisor num_heads;
  HeadValues q_pe;  // on CUDA, it and `out` are aligned to 16 bytes
  HeadValues out;
};

// There are rows, and on CUDA the device is current.
namespace cpu {
void prepare_mla(const char* call, const MlaParams& params, const Context& context);
}

namespace gpu {
void prepare_mla(MlaParams params, const Context& context);
}

}  // namespace kvsieve

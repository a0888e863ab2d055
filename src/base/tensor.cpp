#include "kvsieve/tensor.h"

#include <algorithm>

#include "base/checks.h"

namespace kvsieve {

Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device) {
  const int rank = static_cast<int>(shape.size());
  check_range("contiguous", "the number of dimensions", rank, 0, Tensor::kMaxRank);
  Tensor tensor{.data = const_cast<void*>(data), .dtype = dtype, .device = device, .rank = rank};
  std::ranges::copy(shape, tensor.shape.begin());
  std::int64_t stride = 1;
  for (int dim = rank - 1; dim >= 0; --dim) {
    tensor.strides[dim] = stride;
    stride *= tensor.shape[dim];
  }
  return tensor;
}

const char* name(DType dtype) {
  switch (dtype) {
    case DType::kBool:
      return "bool";
    case DType::kUInt8:
      return "uint8";
    case DType::kUInt16:
      return "uint16";
    case DType::kUInt32:
      return "uint32";
    case DType::kUInt64:
      return "uint64";
    case DType::kInt8:
      return "int8";
    case DType::kInt16:
      return "int16";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      return "int64";
    case DType::kFloat8E4M3:
      return "float8_e4m3fn";
    case DType::kFloat8E4M3Fnuz:
      return "float8_e4m3fnuz";
    case DType::kFloat8E5M2:
      return "float8_e5m2";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kFloat32:
      return "float32";
    case DType::kFloat64:
      return "float64";
    case DType::kOther:
      break;
  }
  return "(unsupported)";
}

}  // namespace kvsieve

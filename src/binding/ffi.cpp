#include "binding/ffi.h"

#include <algorithm>
#include <array>
#include <new>
#include <stdexcept>

#include "base/checks.h"

namespace kvsieve::ffi {
namespace {

struct DTypeCode {
  DLDataTypeCode code;
  int bits;
  DType dtype;
};

constexpr auto kDTypeCodes = std::to_array<DTypeCode>({
    {kDLInt, 32, DType::kInt32},
    {kDLFloat, 32, DType::kFloat32},
    {kDLUInt, 8, DType::kUInt8},
    {kDLFloat8_e4m3fn, 8, DType::kFloat8E4M3},
    {kDLInt, 64, DType::kInt64},
    {kDLBfloat, 16, DType::kBFloat16},
    {kDLFloat, 16, DType::kFloat16},
    {kDLInt, 8, DType::kInt8},
    {kDLBool, 8, DType::kBool},
    {kDLInt, 16, DType::kInt16},
    {kDLUInt, 16, DType::kUInt16},
    {kDLUInt, 32, DType::kUInt32},
    {kDLUInt, 64, DType::kUInt64},
    {kDLFloat8_e4m3fnuz, 8, DType::kFloat8E4M3Fnuz},
    {kDLFloat8_e5m2, 8, DType::kFloat8E5M2},
    {kDLFloat, 64, DType::kFloat64},
});

DType to_dtype(DLDataType type) {
  for (const DTypeCode& known : kDTypeCodes) {
    if (type.code == known.code && type.bits == known.bits && type.lanes == 1) return known.dtype;
  }
  return DType::kOther;
}

Device to_device(const char* call, DLDevice device) {
  if (device.device_type == kDLCPU || device.device_type == kDLCUDAHost) return {};
  if (device.device_type == kDLCUDA) return {DeviceType::kCuda, device.device_id};
  fail(call, "got a tensor on DLPack device type ", device.device_type, ", expected cpu or cuda");
}

Tensor to_tensor(const char* call, const DLTensor& source) {
  Tensor tensor{.data = static_cast<char*>(source.data) + source.byte_offset,
                .dtype = to_dtype(source.dtype),
                .device = to_device(call, source.device),
                .rank = source.ndim};
  std::int64_t dense = 1;
  // Dimensions past kMaxRank are dropped here, and the argument checks refuse the rank.
  for (int dim = std::min(source.ndim, Tensor::kMaxRank) - 1; dim >= 0; --dim) {
    tensor.shape[dim] = source.shape[dim];
    tensor.strides[dim] = source.strides != nullptr ? source.strides[dim] : dense;
    dense *= source.shape[dim];
  }
  return tensor;
}

int raise(const char* kind, const std::exception& error) {
  TVMFFIErrorSetRaisedFromCStr(kind, error.what());
  return -1;
}

}  // namespace

const TVMFFIAny& Arguments::next() {
  if (values_.empty()) fail<TypeError>(call_, "too few arguments");
  const TVMFFIAny& value = values_.front();
  values_ = values_.subspan(1);
  return value;
}

Tensor Arguments::tensor() {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFINone) return {};
  if (value.type_index != kTVMFFITensor) fail<TypeError>(call_, "expected a tensor");
  return to_tensor(call_, *TVMFFITensorGetDLTensorPtr(value.v_obj));
}

std::optional<std::int64_t> Arguments::optional_integer() {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFINone) return std::nullopt;
  if (value.type_index != kTVMFFIInt && value.type_index != kTVMFFIBool) fail<TypeError>(call_, "expected an integer");
  return value.v_int64;
}

std::int64_t Arguments::integer() {
  const std::optional<std::int64_t> value = optional_integer();
  if (!value) fail<TypeError>(call_, "got None, expected an integer");
  return *value;
}

std::string_view Arguments::text() {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFIRawStr) return value.v_c_str;
  if (value.type_index == kTVMFFISmallStr) return {value.v_bytes, value.small_str_len};
  if (value.type_index != kTVMFFIStr) fail<TypeError>(call_, "expected a string");
  const TVMFFIByteArray* bytes = TVMFFIBytesGetByteArrayPtr(value.v_obj);
  return {bytes->data, bytes->size};
}

std::optional<double> Arguments::optional_real() {
  const TVMFFIAny& value = next();
  if (value.type_index == kTVMFFINone) return std::nullopt;
  if (value.type_index != kTVMFFIFloat) fail<TypeError>(call_, "expected a float");
  return value.v_float64;
}

double Arguments::real() {
  const std::optional<double> value = optional_real();
  if (!value) fail<TypeError>(call_, "got None, expected a float");
  return *value;
}

Device Arguments::device() {
  const int index = static_cast<int>(integer());
  return index < 0 ? Device{} : Device{DeviceType::kCuda, index};
}

TVMFFIAny none() { return {}; }

TVMFFIAny to_any(std::int64_t value) {
  TVMFFIAny any{};
  any.type_index = kTVMFFIInt;
  any.v_int64 = value;
  return any;
}

TVMFFIAny to_any(std::string_view text) {
  const TVMFFIByteArray bytes{text.data(), text.size()};
  TVMFFIAny any{};
  if (TVMFFIStringFromByteArray(&bytes, &any) != 0) throw std::bad_alloc();
  return any;
}

int run(TVMFFIAny (*body)(Arguments&), Arguments arguments, TVMFFIAny* result) noexcept {
  try {
    *result = body(arguments);
    return 0;
  } catch (const TypeError& error) {
    return raise("TypeError", error);
  } catch (const std::invalid_argument& error) {
    return raise("ValueError", error);
  } catch (const std::bad_alloc& error) {
    return raise("MemoryError", error);
  } catch (const std::exception& error) {
    return raise("RuntimeError", error);
  }
}

}  // namespace kvsieve::ffi

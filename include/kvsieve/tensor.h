// Borrowed views of memory: what every call takes in place of a framework's tensors.
#pragma once

#include <array>
#include <cstdint>
#include <initializer_list>

namespace kvsieve {

enum class DType : std::uint8_t {
  kOther,
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat8E4M3Fnuz,
  kFloat16,
  kBFloat16,
  kFloat32,
  // These are here so that an error can say what came. Only a swap state holds kInt16.
  kBool,
  kInt16,
  kUInt16,
  kUInt32,
  kUInt64,
  kFloat8E5M2,
  kFloat64,
};

enum class DeviceType : std::uint8_t { kCpu, kCuda };

struct Device {
  DeviceType type = DeviceType::kCpu;
  int index = 0;

  friend bool operator==(const Device&, const Device&) = default;
};

// Strides count elements. A default-constructed view stands for an optional argument that is left out.
struct Tensor {
  static constexpr int kMaxRank = 6;

  void* data = nullptr;
  DType dtype = DType::kOther;
  Device device;
  int rank = -1;
  std::array<std::int64_t, kMaxRank> shape{};
  std::array<std::int64_t, kMaxRank> strides{};

  [[nodiscard]] bool given() const { return rank >= 0; }
};

// A row-major view without gaps. Calls write only to their outputs, so `data` may point to const.
Tensor contiguous(const void* data, DType dtype, std::initializer_list<std::int64_t> shape, Device device = {});

// PyTorch's name for the dtype, such as "float32".
const char* name(DType dtype);

}  // namespace kvsieve

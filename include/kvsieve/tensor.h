// Borrowed views of memory: what every call takes in place of a framework's tensors.
#pragma once

#include <array>
#include <cstdint>

namespace kvsieve {

enum class DType : std::uint8_t {
  kOther,
  kUInt8,
  kInt8,
  kInt32,
  kInt64,
  kFloat8E4M3,
  kFloat16,
  kBFloat16,
  kFloat32,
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

}  // namespace kvsieve

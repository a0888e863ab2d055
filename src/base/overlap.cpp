#include "base/overlap.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstdlib>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

#include "base/checks.h"

namespace kvsieve {
namespace {

// From a tensor's lowest byte to just past its highest. It is empty for a tensor without elements.
struct ByteRange {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  [[nodiscard]] bool meets(const ByteRange& other) const { return begin < other.end && other.begin < end; }
};

ByteRange range_of(const Tensor& tensor) {
  if (!tensor.given() || tensor.rank > Tensor::kMaxRank) return {};
  const std::int64_t element = element_bytes(tensor.dtype);
  const auto address = reinterpret_cast<std::intptr_t>(tensor.data);
  ByteRange range{address, address + element};
  for (int dim = 0; dim < tensor.rank; ++dim) {
    if (tensor.shape[dim] == 0) return {};
    const std::int64_t reach = (tensor.shape[dim] - 1) * tensor.strides[dim] * element;
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

// Tells whether a distance is a sum of steps, each of which may be taken a limited number of times.
class StepSums {
 public:
  void add(const Tensor& tensor) {
    const std::int64_t element = element_bytes(tensor.dtype);
    add(1, element - 1);
    for (int dim = 0; dim < tensor.rank; ++dim) add(std::abs(tensor.strides[dim]) * element, tensor.shape[dim] - 1);
  }

  bool may_reach(std::int64_t distance) {
    merge_steps();
    std::int64_t reach = 0;
    std::int64_t unit = 0;
    for (Step& step : steps_) {
      step.shorter_reach = reach;
      reach += step.bytes * step.most;
      step.unit = unit = std::gcd(unit, step.bytes);
    }
    return may_reach(distance, static_cast<int>(steps_.size()) - 1);
  }

 private:
  struct Step {
    std::int64_t bytes = 0;
    std::int64_t most = 0;
    std::int64_t shorter_reach = 0;  // of all shorter steps together
    std::int64_t unit = 0;           // divides this step and the shorter ones
  };

  void add(std::int64_t bytes, std::int64_t most) {
    if (bytes > 0 && most > 0) steps_.push_back({.bytes = bytes, .most = most});
  }

  // Sorts them. A step is as good as more of a shorter one, if that divides it and leaves no gaps.
  void merge_steps() {
    std::ranges::sort(steps_, std::less{}, &Step::bytes);
    std::vector<Step> merged;
    for (const Step& step : steps_) {
      const auto shorter = std::ranges::find_if(merged, [&](const Step& other) {
        return step.bytes % other.bytes == 0 && step.bytes / other.bytes <= other.most + 1;
      });
      if (shorter == merged.end()) {
        merged.push_back(step);
      } else {
        shorter->most += step.bytes / shorter->bytes * step.most;
      }
    }
    steps_ = std::move(merged);
  }

  // Where each stride spans the shorter ones, as in slices of one buffer, a step has at most two counts to try.
  bool may_reach(std::int64_t distance, int longest) {  // NOLINT(misc-no-recursion): a level for each dimension
    if (longest < 0) return distance == 0;
    const Step& step = steps_[longest];
    if (distance % step.unit != 0) return false;
    for (std::int64_t count = std::min(step.most, distance / step.bytes);
         count >= 0 && distance - count * step.bytes <= step.shorter_reach; --count) {
      if (--tries_left_ < 0 || may_reach(distance - count * step.bytes, longest - 1)) return true;
    }
    return false;
  }

  std::vector<Step> steps_;
  int tries_left_ = 1 << 20;
};

}  // namespace

// A byte is in both if steps up from the lowest byte of one meet steps down from the highest of the other.
bool overlap(const Tensor& a, const Tensor& b) {
  const ByteRange first = range_of(a);
  const ByteRange second = range_of(b);
  if (!first.meets(second)) return false;
  StepSums sums;
  sums.add(a);
  sums.add(b);
  return sums.may_reach(second.end - 1 - first.begin);
}

bool is_same_view(const Tensor& a, const Tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int dim = 0; dim < a.rank; ++dim) {
    if (a.shape[dim] != b.shape[dim] || (a.shape[dim] > 1 && a.strides[dim] != b.strides[dim])) return false;
  }
  return true;
}

void check_apart(const char* call, std::initializer_list<NamedTensor> written,
                 std::initializer_list<NamedTensor> read) {
  constexpr std::size_t kMostWritten = 8;
  std::array<ByteRange, kMostWritten> ranges;
  std::size_t count = 0;
  const auto compare = [&](const NamedTensor& other) {
    const ByteRange range = range_of(other.tensor);
    for (std::size_t i = 0; i < count; ++i) {
      const NamedTensor& own = written.begin()[i];
      if (ranges[i].meets(range) && overlap(own.tensor, other.tensor)) {
        fail(call, own.name, " and ", other.name, " overlap, expected separate memory");
      }
    }
    return range;
  };
  for (const NamedTensor& tensor : written) {
    ranges.at(count) = compare(tensor);
    ++count;
  }
  for (const NamedTensor& tensor : read) compare(tensor);
}

}  // namespace kvsieve

// The formats of index keys. Queries have the format of the keys.
#pragma once

#include <type_traits>

#include "formats/format_list.h"
#include "formats/keys/fp4.h"
#include "formats/keys/fp8.h"
#include "formats/keys/fp8_fnuz.h"

namespace kvsieve {

using KeyFormats = FormatList<Fp8Key, Fp8FnuzKey, Fp4Key>;
using KeyFormat = KeyFormats::Id;

// For code that learns the format at run time.
KVSIEVE_HOST_DEVICE constexpr int key_dim(KeyFormat format) {
  return KeyFormats::get(format, []<class Format>(Format) { return Format::kDim; });
}

KVSIEVE_HOST_DEVICE constexpr int value_bytes(KeyFormat format) {
  return KeyFormats::get(format, []<class Format>(Format) { return Format::kValueBytes; });
}

KVSIEVE_HOST_DEVICE constexpr int code_bits(KeyFormat format) {
  return KeyFormats::get(format, []<class Format>(Format) { return Format::Code::kBits; });
}

constexpr int key_bytes(KeyFormat format) {
  return KeyFormats::get(format, []<class Format>(Format) { return Format::kBytes; });
}

KVSIEVE_HOST_DEVICE constexpr bool has_block_scales(KeyFormat format) {
  return KeyFormats::is(format, []<class Format>(Format) { return Format::kHasBlockScales; });
}

template <class Code>
KVSIEVE_HOST_DEVICE constexpr bool holds(KeyFormat format) {
  return KeyFormats::is(format, []<class Format>(Format) { return std::is_same_v<typename Format::Code, Code>; });
}

}  // namespace kvsieve

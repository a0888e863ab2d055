// Formats as callers and messages name them.
#pragma once

#include <cctype>
#include <string>
#include <string_view>

#include "base/checks.h"

namespace kvsieve {

template <class Format>
std::string width_and_name() {
  return std::to_string(Format::kBytes) + " for " + Format::kName;
}

// The name that `format=` takes: "V3.2" is "v32".
template <class Format>
const std::string& argument_name() {
  static const std::string name = [] {
    std::string text;
    for (const char letter : std::string_view(Format::kName)) {
      if (letter != '.') text += static_cast<char>(std::tolower(letter));
    }
    return text;
  }();
  return name;
}

// The format that an enumerator of the public API asks for.
template <class List, class Name>
typename List::Id public_format(const char* call, Name name) {
  const auto format = List::find([&]<class Format>(Format) {
    if constexpr (requires { Format::kPublicName; }) return Format::kPublicName == name;
    return false;
  });
  if (!format) fail(call, "format is ", static_cast<int>(name), ", expected one of its enumerators");
  return *format;
}

}  // namespace kvsieve

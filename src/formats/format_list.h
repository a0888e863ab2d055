// A list of format types. At run time a format is its place in the list.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <type_traits>

#include "base/portability.h"

namespace kvsieve {

// The functions that it takes get a format as an empty argument. One with a constraint sees only the formats that meet
// it.
template <class First, class... Others>
class FormatList {
 public:
  enum class Id : std::uint8_t {};

  template <class Format>
    requires(std::is_same_v<Format, First> || ... || std::is_same_v<Format, Others>)
  static constexpr Id kId = [] {
    int place = 0;
    static_cast<void>((std::is_same_v<Format, First> || ... || (++place, std::is_same_v<Format, Others>)));
    return static_cast<Id>(place);
  }();

  // Calls visit(Format{}) for the format `id`.
  template <class Visit>
  KVSIEVE_HOST_DEVICE static void with(Id id, const Visit& visit) {
    static_assert((std::is_invocable_v<Visit, First> || ... || std::is_invocable_v<Visit, Others>));
    static_cast<void>((visit_if<First>(id == kId<First>, visit) || ... || visit_if<Others>(id == kId<Others>, visit)));
  }

  // property(Format{}) for the format `id`.
  template <class Property>
  KVSIEVE_HOST_DEVICE static constexpr auto get(Id id, const Property& property) {
    auto value = property(First{});
    ((value = id == kId<Others> ? property(Others{}) : value), ...);
    return value;
  }

  // The same for a test. It compiles to a comparison for each format that passes, and no branch.
  template <class Test>
  KVSIEVE_HOST_DEVICE static constexpr bool is(Id id, Test /*test*/) {
    return (passes<First, Test>(id) | ... | passes<Others, Test>(id)) != 0;
  }

  // How many formats pass a test.
  template <class Test>
  static constexpr int count(const Test& test) {
    return (int{test(First{})} + ... + int{test(Others{})});
  }

  template <class Visit>
  static constexpr void for_each(const Visit& visit) {
    (visit_if<First>(true, visit), ..., visit_if<Others>(true, visit));
  }

  // The first format that passes a test.
  template <class Test>
  static constexpr std::optional<Id> find(const Test& test) {
    std::optional<Id> found;
    for_each([&]<class Format>(Format format) {
      if constexpr (std::is_invocable_v<Test, Format>) {
        if (!found && test(format)) found = kId<Format>;
      }
    });
    return found;
  }

  // "a or b", of what describe(Format{}) returns.
  template <class Describe>
  static std::string alternatives(const Describe& describe) {
    std::string text;
    for_each([&]<class Format>(Format format) {
      if constexpr (std::is_invocable_v<Describe, Format>)
        text.append(text.empty() ? "" : " or ").append(describe(format));
    });
    return text;
  }

 private:
  template <class Format, class Test>
  KVSIEVE_HOST_DEVICE static constexpr unsigned passes(Id id) {
    if constexpr (Test{}(Format{})) return id == kId<Format>;
    return 0;
  }

  template <class Format, class Visit>
  KVSIEVE_HOST_DEVICE static constexpr bool visit_if(bool is_wanted, const Visit& visit) {
    if constexpr (std::is_invocable_v<Visit, Format>) {
      if (is_wanted) visit(Format{});
      return is_wanted;
    } else {
      return false;
    }
  }
};

}  // namespace kvsieve

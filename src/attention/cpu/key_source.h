// Which keys a tile attends to: all that dense and sparse attention differ in.
#pragma once

#include <array>
#include <cstdint>

#include "attention/cpu/tile.h"
#include "attention/params.h"

namespace kvsieve::cpu {

inline constexpr int kBlockKeys = 48;

// The two parts of a query or a key, as in TokenCache. In grouped-query attention they are a key and its value.
struct Token {
  const void* values;
  const void* rest;  // null for 16-bit values without rope
};

// How grouped-query attention's keys and values are read.
struct HeadCodes {
  bool is_fp8 = false;
  float key_scale = 1.0F;
  float value_scale = 1.0F;
};

inline Token token_at(const Vectors<const std::uint16_t>& values, const Vectors<const std::uint16_t>& rest, int outer,
                      int inner) {
  return {values.at(outer, inner), rest.data != nullptr ? rest.at(outer, inner) : nullptr};
}

// The keys of up to kBlockKeys positions, less those that no query sees.
struct KeyBlock {
  int num_keys = 0;
  int num_shared = 0;  // the first keys, which every query sees
  HeadCodes heads;
  std::array<Token, kBlockKeys> tokens{};
  std::array<TokenFormat, kBlockKeys> formats{};
  std::array<float, kBlockKeys> positions{};  // exact wherever they decide what a query sees

  void add(Token token, TokenFormat format, int position, bool is_shared) {
    formats[num_keys] = format;
    tokens[num_keys] = token;
    positions[num_keys++] = static_cast<float>(position);
    if (is_shared) ++num_shared;
  }
};

class KeySource {
 public:
  virtual ~KeySource() = default;

  // One of the tile's rows sees the positions below this. It never falls from row to row.
  [[nodiscard]] virtual int visible(const QueryTile& tile, int row) const = 0;

  // The keys of positions begin .. end, which lie within the tile's length.
  [[nodiscard]] virtual KeyBlock locate(const QueryTile& tile, int begin, int end) const = 0;
};

}  // namespace kvsieve::cpu

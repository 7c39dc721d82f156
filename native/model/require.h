#pragma once

#include <stdexcept>

namespace lb {

// Refuses a caller's mistake; the C ABI turns it into LB_BAD_ARGUMENT.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

constexpr bool within(int value, int count) { return value >= 0 && value < count; }

}  // namespace lb

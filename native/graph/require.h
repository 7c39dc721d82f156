#pragma once

#include <stdexcept>

namespace lb {

// Refuses a caller's mistake; the C ABI turns it into LB_BAD_ARGUMENT.
inline void require(bool holds, const char* otherwise) {
  if (!holds) throw std::invalid_argument(otherwise);
}

// Becomes LB_OUT_OF_MEMORY. Unlike std::bad_alloc, it can say whose memory.
struct OutOfMemory : std::runtime_error {
  using std::runtime_error::runtime_error;
};

constexpr bool within(int value, int count) { return value >= 0 && value < count; }

}  // namespace lb

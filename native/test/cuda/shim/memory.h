// Device and pinned memory. New memory is all ones, which is NaN in every float format and -1 as an index.
#pragma once

#include <cstddef>

namespace shim {

constexpr int kPoison = 0xff;

// Memory between two margins. AddressSanitizer stops any access to them; without it, a read gives poison and
// `check_margins` finds a write.
struct Region {
  static constexpr size_t kMargin = 4096 - 256;  // leaves memory as aligned as cudaMalloc promises, and no better

  void raise_margins() const;
  void lower_margins() const;
  void check_margins(const char* name) const;
  bool holds(const void* pointer, size_t bytes) const {
    const size_t offset = reinterpret_cast<size_t>(pointer) - reinterpret_cast<size_t>(first);
    return offset <= size && bytes <= size - offset;
  }

  char* first;
  size_t size;
};

enum class Place { kPageable, kPinned, kDevice, kFreed };

struct Allocation : Region {
  Place place;
  int device;
};

// The allocation that `pointer` is in or just outside, even a freed one. Null for pageable memory.
const Allocation* find_allocation(const void* pointer);

// Fails unless the device can reach all of these bytes.
void require_reachable(const void* pointer, size_t bytes, const char* name);

// Device memory is mapped only while one of these lives, so host code that follows a device pointer crashes.
struct DeviceAccess {
  DeviceAccess();
  ~DeviceAccess();
};

}  // namespace shim

#pragma once

#include <cstddef>
#include <vector>

#include "cpu/thread_pool.h"

namespace lb::cpu {

constexpr int kHugePage = 2 << 20;

// Zeroed address space that takes memory only where it is touched, in huge pages where the system has them.
class Pages {
 public:
  Pages() = default;
  explicit Pages(size_t bytes);
  Pages(Pages&& other) noexcept { swap(other); }
  Pages& operator=(Pages&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Pages();

  // If that takes new pages, the contents are lost.
  void reserve(size_t bytes) {
    if (bytes > size_) *this = Pages(bytes > 2 * size_ ? bytes : 2 * size_);
  }

  // Takes memory for the huge page at `offset`, or for its part before `end`. It changes no byte.
  void populate(size_t offset, size_t end) const;

  char* data() const { return data_; }
  size_t size() const { return size_; }

 private:
  void swap(Pages& other) noexcept;

  void* mapping_ = nullptr;
  char* data_ = nullptr;
  size_t size_ = 0;
};

// Lays allocations end to end, so that small matrices share huge pages and a pass over them is one stream.
class Arena {
 public:
  char* allocate(size_t bytes);
  // Takes the pages up to `address` and a few more, on all threads. A writer's fault would leave the others waiting.
  void populate(const char* address, ThreadPool& pool);

 private:
  struct Region {
    Pages pages;
    size_t used = 0, populated = 0;
  };

  std::vector<Region> regions_;
};

}  // namespace lb::cpu

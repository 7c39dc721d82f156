#include "cpu/pages.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <new>
#include <utility>

#include "graph/numbers.h"

namespace lb::cpu {
namespace {

constexpr size_t kArenaRegion = size_t{256} << 20;

}  // namespace

Pages::Pages(size_t bytes) : size_(bytes) {
  void* mapping =
      mmap(nullptr, size_ + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (mapping == MAP_FAILED) throw std::bad_alloc();
  mapping_ = mapping;
  data_ = reinterpret_cast<char*>(round_up(reinterpret_cast<uintptr_t>(mapping), kHugePage));
#ifdef MADV_HUGEPAGE
  madvise(data_, size_, MADV_HUGEPAGE);  // only advice: small pages work too
#endif
}

Pages::~Pages() {
  if (mapping_) munmap(mapping_, size_ + kHugePage);
}

void Pages::swap(Pages& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
}

char* Arena::allocate(size_t bytes) {
  if (regions_.empty() || bytes > regions_.back().size() - used_) {
    regions_.emplace_back(round_up(std::max(bytes, kArenaRegion), kHugePage));
    used_ = 0;
  }
  char* start = regions_.back().data() + used_;
  used_ += round_up(bytes, 64);
  return start;
}

}  // namespace lb::cpu

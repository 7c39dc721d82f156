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

void Pages::populate([[maybe_unused]] size_t offset, [[maybe_unused]] size_t end) const {
#ifdef MADV_POPULATE_WRITE
  // If this fails, the page is taken when it is written.
  madvise(data_ + offset, std::min<size_t>(kHugePage, end - offset), MADV_POPULATE_WRITE);
#endif
}

void Pages::swap(Pages& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
}

char* Arena::allocate(size_t bytes) {
  if (regions_.empty() || bytes > regions_.back().pages.size() - regions_.back().used)
    regions_.push_back({Pages(round_up(std::max(bytes, kArenaRegion), kHugePage))});
  Region& region = regions_.back();
  char* start = region.pages.data() + region.used;
  region.used += round_up(bytes, 64);
  return start;
}

void Arena::populate(const char* address, ThreadPool& pool) {
  for (Region& region : regions_) {
    const size_t offset = reinterpret_cast<uintptr_t>(address) - reinterpret_cast<uintptr_t>(region.pages.data());
    if (offset < region.populated || offset >= region.used) continue;
    const size_t start = region.populated, end = std::min(region.used, offset + size_t(pool.size()) * kHugePage);
    region.populated = round_up(end, kHugePage);
    pool.run(int((region.populated - start) / kHugePage),
             [&](int page, int) { region.pages.populate(start + size_t(page) * kHugePage, region.used); });
  }
}

}  // namespace lb::cpu

#include "memory.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>

#include "partial_collective.h"
#include "streams.h"

#ifdef LB_SHIM_ASAN
// Not its macros, which do nothing in a file that is compiled without the sanitizer, as this one is.
#include <sanitizer/asan_interface.h>
#else
#define __asan_poison_memory_region(first, size) (void)(first)
#define __asan_unpoison_memory_region(first, size) (void)(first)
#endif

namespace shim {
namespace {

constexpr size_t kPoisonFileBytes = 4 << 20;
constexpr int kAnonymous = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

// Keyed by the end of their pages. Freed addresses are never used again, so a dangling pointer is always known for one.
auto& allocations = *new std::map<const char*, Allocation>;
auto& on_device = *new std::set<const Allocation*>;
size_t device_bytes[kMaxDevices];

char* first_page(const Region& region) { return region.first - Region::kMargin; }
size_t paged_size(size_t size) { return lb::round_up(size + 2 * Region::kMargin, getpagesize()); }
size_t total_bytes() { return size_t(setting("LLMBENCH_SHIM_MEMORY", 1 << 30)); }
size_t free_bytes() { return total_bytes() - std::min(device_bytes[current_device()], total_bytes()); }

// Private mappings of this file are poisoned without being touched, so a large cache costs only the pages in use.
int poison_file() {
  static std::FILE* const file = [] {
    std::FILE* made = std::tmpfile();
    const std::vector<char> poison(kPoisonFileBytes, char(kPoison));
    require(made && std::fwrite(poison.data(), poison.size(), 1, made) == 1 && std::fflush(made) == 0,
            "the shim could not write a temporary file");
    return made;
  }();
  return fileno(file);
}

void* allocate(size_t size, Place place) {
  require_no_capture("an allocation");
  require_no_partial_collective("an allocation");
  ++counted.allocations;
  if (size == 0) return nullptr;
  require(place != Place::kDevice || size <= free_bytes(), "out of memory", cudaErrorMemoryAllocation);
  const size_t paged = paged_size(size), guard = 1 << 20;
  void* reserved = mmap(nullptr, paged + 2 * guard, PROT_NONE, kAnonymous, -1, 0);
  require(reserved != MAP_FAILED, "out of memory", cudaErrorMemoryAllocation);
  char* pages = static_cast<char*>(reserved) + guard;
  for (size_t at = 0; at < paged; at += kPoisonFileBytes) {
    const void* mapped = mmap(pages + at, std::min(kPoisonFileBytes, paged - at),
                              place == Place::kDevice ? PROT_NONE : PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, poison_file(), 0);
    require(mapped != MAP_FAILED, "out of memory", cudaErrorMemoryAllocation);
  }
  const Allocation& allocation =
      allocations[pages + paged] = {{pages + Region::kMargin, size}, place, current_device()};
  allocation.raise_margins();
  if (place == Place::kDevice) {
    on_device.insert(&allocation);
    device_bytes[allocation.device] += size;
  }
  return allocation.first;
}

void deallocate(void* pointer, Place place) {
  if (!pointer) return;
  auto* allocation = const_cast<Allocation*>(find_allocation(pointer));
  require(allocation && allocation->first == pointer && allocation->place == place,
          "memory was freed twice, or by the wrong call");
  require_no_capture("freeing memory");
  finish_all_streams();
  if (on_device.erase(allocation)) device_bytes[allocation->device] -= allocation->size;
  allocation->place = Place::kFreed;
  mmap(first_page(*allocation), paged_size(allocation->size), PROT_NONE, kAnonymous | MAP_FIXED, -1, 0);
}

void protect_device_memory(int access) {
  for (const Allocation* allocation : on_device)
    mprotect(first_page(*allocation), paged_size(allocation->size), access);
}

Place place_of(const void* pointer) {
  const Allocation* allocation = find_allocation(pointer);
  return allocation ? allocation->place : Place::kPageable;
}

}  // namespace

void Region::raise_margins() const {
  for (char* margin : {first - kMargin, first + size}) __asan_poison_memory_region(margin, kMargin);
}

void Region::lower_margins() const {
  for (char* margin : {first - kMargin, first + size}) __asan_unpoison_memory_region(margin, kMargin);
}

void Region::check_margins(const char* name) const {
  unsigned char before = kPoison, after = kPoison;
  for (size_t at = 0; at < kMargin; ++at) {
    before &= (first - kMargin)[at];
    after &= first[size + at];
  }
  if (before != kPoison || after != kPoison) {
    fail(cudaErrorIllegalAddress, "a write out of bounds, %s %s of %zu bytes", after != kPoison ? "after" : "before",
         name, size);
  }
}

const Allocation* find_allocation(const void* pointer) {
  const char* byte = static_cast<const char*>(pointer);
  const auto found = allocations.upper_bound(byte);
  return found != allocations.end() && byte >= first_page(found->second) ? &found->second : nullptr;
}

void require_reachable(const void* pointer, size_t bytes, const char* name) {
  static const Allocation* recent = nullptr;
  if (!recent || !recent->holds(pointer, bytes)) recent = find_allocation(pointer);
  if (!recent) fail(cudaErrorIllegalAddress, "%s is a host pointer, or a wild one", name);
  if (recent->place == Place::kFreed) fail(cudaErrorIllegalAddress, "%s is in freed memory", name);
  if (recent->device != current_device()) fail(cudaErrorIllegalAddress, "%s is on another device", name);
  if (!recent->holds(pointer, bytes)) {
    fail(cudaErrorIllegalAddress, "%s is out of bounds: %zu bytes at %td of %zu", name, bytes,
         static_cast<const char*>(pointer) - recent->first, recent->size);
  }
}

DeviceAccess::DeviceAccess() { protect_device_memory(PROT_READ | PROT_WRITE); }
DeviceAccess::~DeviceAccess() { protect_device_memory(PROT_NONE); }

}  // namespace shim

using namespace shim;

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return call([&] {
    *free = free_bytes();
    *total = total_bytes();
  });
}

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return call([&] { *pointer = allocate(size, Place::kDevice); });
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return call([&] { *pointer = allocate(size, Place::kPinned); });
}

cudaError_t cudaFree(void* pointer) {
  return release([&] { deallocate(pointer, Place::kDevice); });
}

cudaError_t cudaFreeHost(void* pointer) {
  return release([&] { deallocate(pointer, Place::kPinned); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind kind, cudaStream_t stream) {
  return call([&] {
    if (size == 0) return;
    const Place source = place_of(from), target = place_of(to);
    require((source == Place::kDevice) == (kind != cudaMemcpyHostToDevice) &&
                (target == Place::kDevice) == (kind != cudaMemcpyDeviceToHost),
            "a copy's pointers are not where its direction says");
    const auto distance = std::abs(reinterpret_cast<intptr_t>(to) - reinterpret_cast<intptr_t>(from));
    require(size_t(distance) >= size, "a copy overlaps itself");
    if (source == Place::kPageable || target == Place::kPageable) require_no_capture("a copy of pageable memory");
    // The driver takes pageable memory before it returns. Pinned memory is read when the stream gets there.
    std::vector<char> staged;
    if (source == Place::kPageable)
      staged.assign(static_cast<const char*>(from), static_cast<const char*>(from) + size);
    enqueue(stream, [=, staged = std::move(staged)] {
      if (source != Place::kPageable) require_reachable(from, size, "a copy's source");
      if (target != Place::kPageable) require_reachable(to, size, "a copy's target");
      std::memcpy(to, staged.empty() ? from : staged.data(), size);
    });
  });
}

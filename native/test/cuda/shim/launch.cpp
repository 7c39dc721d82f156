// The checks on a launch's shape and on its argument.
#include <cxxabi.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <memory>

#include "grid.h"
#include "partial_collective.h"
#include "streams.h"

namespace shim {
namespace {

auto& allowed_shared_bytes = *new std::map<std::pair<int, const void*>, size_t>;  // by device and kernel

size_t shared_limit(const void* kernel) {
  const auto found = allowed_shared_bytes.find({current_device(), kernel});
  return found == allowed_shared_bytes.end() ? kDefaultSharedBytes : found->second;
}

void check_shape(const Launch& launch) {
  const dim3 grid = launch.config.gridDim, block = launch.config.blockDim;
  if (grid.x - 1 >= 0x7fffffff || grid.y - 1 >= 65535 || grid.z - 1 >= 65535) {
    fail(cudaErrorInvalidConfiguration, "a grid of %u x %u x %u blocks", grid.x, grid.y, grid.z);
  }
  if (block.x - 1 >= 1024 || block.y - 1 >= 1024 || block.z - 1 >= 64 || block.x * block.y * block.z > kMaxThreads) {
    fail(cudaErrorInvalidConfiguration, "a block of %u x %u x %u threads", block.x, block.y, block.z);
  }
  if (launch.config.dynamicSmemBytes > shared_limit(launch.kernel)) {
    fail(cudaErrorInvalidValue, "%zu bytes of shared memory, of %zu allowed", launch.config.dynamicSmemBytes,
         shared_limit(launch.kernel));
  }
}

// Two small integers side by side also make an address, but one far below the heap and the stacks, or an unused one.
bool is_host_memory(uintptr_t address) {
  const uintptr_t page = uintptr_t(getpagesize());
  unsigned char resident = 0;
  return address >> 46 == 1 && mincore(reinterpret_cast<void*>(address / page * page), 1, &resident) == 0 &&
         resident & 1;
}

// The allocations that the argument points into.
std::vector<const Allocation*> check_argument(const std::vector<char>& argument) {
  std::vector<const Allocation*> reached;
  for (size_t at = 0; at + sizeof(void*) <= argument.size(); at += sizeof(void*)) {
    const void* pointer;
    std::memcpy(&pointer, &argument[at], sizeof pointer);
    const Allocation* allocation = find_allocation(pointer);
    if (allocation ? allocation->place == Place::kFreed : is_host_memory(reinterpret_cast<uintptr_t>(pointer))) {
      fail(cudaErrorIllegalAddress, "byte %zu of the argument holds a %s pointer", at, allocation ? "freed" : "host");
    }
    if (!allocation) continue;
    require(allocation->device == current_device(), "the argument points to another device", cudaErrorIllegalAddress);
    reached.push_back(allocation);
  }
  return reached;
}

template <class Body>
void naming_the_kernel(const Launch& launch, Body body) {
  try {
    body();
  } catch (Fault& fault) {
    const std::unique_ptr<char, void (*)(void*)> name(
        abi::__cxa_demangle(launch.argument_type->name(), nullptr, nullptr, nullptr), std::free);
    fault.message += std::string(", in the kernel that takes ") + name.get();
    throw;
  }
}

}  // namespace

cudaError_t launch(Launch launch) {
  return call([&] {
    require_no_partial_collective("a launch");
    naming_the_kernel(launch, [&] { check_shape(launch); });
    enqueue(launch.config.stream, [launch] {
      naming_the_kernel(launch, [&] {
        const auto reached = check_argument(launch.argument);
        run_grid(launch);
        for (const Allocation* allocation : reached) allocation->check_margins("an allocation");
      });
    });
  });
}

cudaError_t allow_shared_memory(const void* kernel, int bytes) {
  return call([&] {
    if (size_t(bytes) > kMaxSharedBytes)
      fail(cudaErrorInvalidValue, "no block can have %d bytes of shared memory", bytes);
    allowed_shared_bytes[{current_device(), kernel}] = size_t(bytes);
  });
}

// Registers are not counted.
cudaError_t count_resident_blocks(int* blocks, const void* kernel, int threads, size_t shared_bytes) {
  constexpr size_t kReservedBytes = 1 << 10;
  return call([&] {
    require(threads > 0, "a block has no threads");
    const int by_memory = int((kMaxSharedBytes + kReservedBytes) / (shared_bytes + kReservedBytes));
    const bool fits = shared_bytes <= shared_limit(kernel) && threads <= kMaxThreads;
    *blocks = fits ? std::min({16, 1536 / lb::round_up(threads, kWarpSize), by_memory}) : 0;
  });
}

}  // namespace shim

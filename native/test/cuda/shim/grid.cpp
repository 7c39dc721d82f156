#include "grid.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <optional>

uint3 threadIdx, blockIdx;
dim3 blockDim, gridDim;

namespace shim {
namespace {

Thread* const threads = new Thread[kMaxThreads];
int started_threads = 0;
Fiber scheduler;
const Launch* running;
std::optional<Fault> thread_fault;

alignas(4096) char shared_bytes[kMaxSharedBytes + 2 * Region::kMargin];
Region shared{shared_bytes + Region::kMargin, 0};

// The lanes of the running warp in the order of their turns, then null.
Thread* turns[kWarpSize + 1];
Thread** turn;
void* lane_operands[kWarpSize];

void enter(Fiber& from) {
  if (*turn) threadIdx = (*turn)->index;
  from.switch_to(*turn ? (*turn)->fiber : scheduler);
}

void wait_at(WarpOperation operation, Site site) {
  Thread& thread = **turn++;
  thread.operation = operation;
  thread.site = site;
  enter(thread.fiber);
}

[[noreturn]] void run_threads() {
  for (;;) {
    try {
      running->thread();
    } catch (const Fault& fault) {
      if (!thread_fault) thread_fault = fault;
    }
    wait_at(nullptr, {"", 0});
  }
}

std::string describe(Site site) {
  const char* slash = std::strrchr(site.file, '/');
  return site.line ? std::string(slash ? slash + 1 : site.file) + ":" + std::to_string(site.line) : "its end";
}

void require_together(const Thread& a, const Thread& b) {
  if (a.operation == b.operation && a.site.line == b.site.line &&
      (a.site.file == b.site.file || std::strcmp(a.site.file, b.site.file) == 0)) {
    return;
  }
  fail(cudaErrorLaunchFailure, "a divergent %s: thread %td is at %s and thread %td at %s",
       a.operation || b.operation ? "warp" : "barrier", &a - threads, describe(a.site).c_str(), &b - threads,
       describe(b.site).c_str());
}

// Up to its next barrier, or its end.
void run_warp(Thread* lanes, int count) {
  for (int lane = 0; lane < count; ++lane) turns[lane] = lanes + lane;
  std::shuffle(turns, turns + count, chance());
  turns[count] = nullptr;
  for (;; std::reverse(turns, turns + count)) {
    turn = turns;
    enter(scheduler);
    if (thread_fault) throw *thread_fault;
    for (int lane = 1; lane < count; ++lane) require_together(lanes[0], lanes[lane]);
    if (!lanes->operation) return;
    if (count < kWarpSize) fail_at(lanes->site, cudaErrorLaunchFailure, "a warp operation lacks some of its 32 lanes");
    lanes->operation(lane_operands);
  }
}

void run_block(int thread_count, std::vector<int>& warps) {
  std::memset(shared.first, kPoison, shared.size);
  for (Thread* thread = threads; thread < threads + thread_count; ++thread) {
    thread->copies.clear();
    thread->committed_groups = 0;
  }
  do {
    std::shuffle(warps.begin(), warps.end(), chance());
    for (int first : warps) run_warp(threads + first, std::min(kWarpSize, thread_count - first));
    for (int first : warps) require_together(threads[0], threads[first]);
  } while (threads[0].site.line);
}

uint3 coordinates(size_t index, dim3 size) {
  return {unsigned(index % size.x), unsigned(index / size.x % size.y), unsigned(index / size.x / size.y)};
}

}  // namespace

void run_grid(const Launch& launch) {
  running = &launch;
  gridDim = launch.config.gridDim;
  blockDim = launch.config.blockDim;
  const int thread_count = int(blockDim.x * blockDim.y * blockDim.z);
  for (; started_threads < thread_count; ++started_threads) threads[started_threads].fiber.start(run_threads);
  for (int index = 0; index < thread_count; ++index) threads[index].index = coordinates(size_t(index), blockDim);

  shared.lower_margins();
  shared.size = launch.config.dynamicSmemBytes;
  std::memset(shared_bytes, kPoison, shared.size + 2 * Region::kMargin);
  shared.raise_margins();

  std::vector<int> warps;
  for (int first = 0; first < thread_count; first += kWarpSize) warps.push_back(first);
  std::vector<size_t> blocks(size_t{gridDim.x} * gridDim.y * gridDim.z);
  std::iota(blocks.begin(), blocks.end(), 0);
  std::shuffle(blocks.begin(), blocks.end(), chance());
  for (size_t block : blocks) {
    blockIdx = coordinates(block, gridDim);
    run_block(thread_count, warps);
  }
  shared.check_margins("shared memory");
}

Thread& this_thread() { return **turn; }
const Region& shared_region() { return shared; }

void join_warp(WarpOperation operation, void* operands, Site site) {
  lane_operands[size_t(*turn - threads) % kWarpSize] = operands;
  wait_at(operation, site);
}

void fail_at(Site site, cudaError_t code, const std::string& message) {
  fail(code, "%s, at %s in block (%u, %u, %u)", message.c_str(), describe(site).c_str(), blockIdx.x, blockIdx.y,
       blockIdx.z);
}

}  // namespace shim

void __syncthreads(shim::Site site) { shim::wait_at(nullptr, site); }

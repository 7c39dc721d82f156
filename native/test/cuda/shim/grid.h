// Runs a kernel, a fiber for each thread. Blocks, warps and lanes take their turns in shuffled order, and each runs
// as far as it can, so one that lacks a barrier gets as far ahead of the others as it ever could.
#pragma once

#include "device.h"
#include "fiber.h"
#include "memory.h"

namespace shim {

// What a whole warp does at once, given each lane's operands.
using WarpOperation = void (*)(void* const* operands);

struct PendingCopy {
  void* shared;
  const void* global;  // null for zeros
  int group;
};

struct Thread {
  Fiber fiber;
  uint3 index;
  // What it waits at: a warp operation, else a barrier, else (with no line) the end of the kernel.
  WarpOperation operation = nullptr;
  Site site;
  std::vector<PendingCopy> copies;
  int committed_groups = 0;
};

void run_grid(const Launch& launch);

// These are for the running thread.
Thread& this_thread();
const Region& shared_region();
void join_warp(WarpOperation operation, void* operands, Site site);
[[noreturn]] void fail_at(Site site, cudaError_t code, const std::string& message);

}  // namespace shim

// Shuffles, cp.async, ldmatrix and mma, with the lane layouts of the PTX manual.
#include <algorithm>
#include <cstring>

#include "grid.h"
#include "ptx.cuh"

namespace shim {
namespace {

template <class Operands>
Operands& of(void* const* operands, int lane) {
  return *static_cast<Operands*>(operands[lane]);
}

void require_aligned(const void* pointer, const char* name, Site site) {
  if (reinterpret_cast<uintptr_t>(pointer) % 16) {
    fail_at(site, cudaErrorMisalignedAddress, std::string(name) + " is not aligned to 16 bytes");
  }
}

void require_shared(const void* pointer, const char* name, Site site) {
  if (!shared_region().holds(pointer, 16)) {
    fail_at(site, cudaErrorIllegalAddress, std::string(name) + " is outside shared memory");
  }
  require_aligned(pointer, name, site);
}

struct Shuffle {
  uint32_t given;
  int source;
  uint32_t taken;
};

void shuffle_lanes(void* const* operands) {
  for (int lane = 0; lane < kWarpSize; ++lane) {
    Shuffle& own = of<Shuffle>(operands, lane);
    own.taken = of<Shuffle>(operands, own.source).given;
  }
}

struct MatrixLoad {
  uint32_t* to;
  const uint16_t* row;
};

// Lane 4r + c gets elements 2c and 2c + 1 of each matrix's row r, or of its column r if transposed.
template <bool Transposed>
void load_lanes(void* const* operands) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    uint16_t rows[8][8];
    for (int row = 0; row < 8; ++row) std::memcpy(rows[row], of<MatrixLoad>(operands, 8 * matrix + row).row, 16);
    for (int lane = 0; lane < kWarpSize; ++lane) {
      const auto element = [&](int at) -> uint32_t { return Transposed ? rows[at][lane / 4] : rows[lane / 4][at]; };
      of<MatrixLoad>(operands, lane).to[matrix] = element(lane % 4 * 2) | element(lane % 4 * 2 + 1) << 16;
    }
  }
}

template <bool Transposed>
void load(uint32_t* to, const void* shared, Site site) {
  require_shared(shared, "a row of ldmatrix", site);
  MatrixLoad operands{to, static_cast<const uint16_t*>(shared)};
  join_warp(load_lanes<Transposed>, &operands, site);
}

struct Gemm {
  float* sums;
  const uint32_t* a;
  uint32_t b[2];
};

template <class Format>
const float* widened_values() {
  static float values[1 << 16];
  for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = lb::widen(Format{uint16_t(bits)});
  return values;
}

// m16n8k16. With g = lane / 4 and t = 2 * (lane % 4), a lane holds pairs that start at
//   A: (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8)    B: (t, g), (t + 8, g)    sums: (g, t), (g + 8, t)
template <class Format>
void multiply_lanes(void* const* operands) {
  static const float* const widened = widened_values<Format>();
  using Row = float __attribute__((vector_size(8 * sizeof(float))));
  float a[16][16];
  Row b[16], sums[16] = {};
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const Gemm& own = of<Gemm>(operands, lane);
    const int g = lane / 4, t = lane % 4 * 2;
    for (int half = 0; half < 2; ++half) {
      const auto value = [half](uint32_t pair) { return widened[pair >> 16 * half & 0xffff]; };
      for (int at = 0; at < 4; ++at) a[g + at % 2 * 8][t + at / 2 * 8 + half] = value(own.a[at]);
      for (int at = 0; at < 2; ++at) b[t + at * 8 + half][g] = value(own.b[at]);
    }
  }
  for (int row = 0; row < 16; ++row) {
    for (int depth = 0; depth < 16; ++depth) sums[row] += a[row][depth] * b[depth];
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    float* own = of<Gemm>(operands, lane).sums;
    for (int at = 0; at < 4; ++at) own[at] += sums[lane / 4 + at / 2 * 8][lane % 4 * 2 + at % 2];
  }
}

}  // namespace

uint32_t shuffle_bits(unsigned mask, uint32_t bits, int source_lane, Site site) {
  if (mask != ~0u) fail_at(site, cudaErrorLaunchFailure, "the shim has only whole-warp masks");
  Shuffle operands{bits, source_lane, 0};
  join_warp(shuffle_lanes, &operands, site);
  return operands.taken;
}

char* shared_memory() { return shared_region().first; }

void copy_async(void* shared, const void* global, bool wanted, Site site) {
  require_shared(shared, "the target of cp.async", site);
  require_aligned(global, "the source of cp.async", site);
  try {
    if (wanted) require_reachable(global, 16, "the source of cp.async");
  } catch (const Fault& fault) {
    fail_at(site, fault.code, fault.message);
  }
  // The data may land at any time before its wait, so neither the old bytes nor the new can be relied on.
  std::memset(shared, kPoison, 16);
  Thread& thread = this_thread();
  thread.copies.push_back({shared, wanted ? global : nullptr, thread.committed_groups});
}

void commit_copies() { ++this_thread().committed_groups; }

void wait_copies(int pending) {
  static constexpr char kZeros[16] = {};
  Thread& thread = this_thread();
  auto copy = thread.copies.begin();
  for (; copy != thread.copies.end() && copy->group < thread.committed_groups - pending; ++copy) {
    std::memcpy(copy->shared, copy->global ? copy->global : kZeros, 16);
  }
  thread.copies.erase(thread.copies.begin(), copy);
}

void ldmatrix(uint32_t (&to)[4], const void* shared, Site site) { load<false>(to, shared, site); }
void ldmatrix_transposed(uint32_t (&to)[4], const void* shared, Site site) { load<true>(to, shared, site); }

void mma(bool f16, float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, Site site) {
  Gemm operands{sums, a, {b0, b1}};
  join_warp(f16 ? multiply_lanes<lb::F16> : multiply_lanes<lb::BF16>, &operands, site);
}

}  // namespace shim

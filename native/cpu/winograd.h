// Winograd's inner product (1968): a0 w0 + a1 w1 = (a0 + w1)(a1 + w0) - a0 a1 - w0 w1. The last two terms do not depend
// on the other operand, so two multiplications become one and two additions. In integers the result is exact.
//
// Zen 4 and 5 add on four vector pipes and multiply on two. So a run of columns is cut in three: the first two parts
// are multiplied in this way, and the rest directly, which keeps all four pipes busy.
#pragma once

#include <algorithm>

#include "cpu/integer_dot.h"
#include "cpu/tile.h"

namespace lb::cpu {

// Intel adds on the ports that it multiplies on, so it has nothing to gain. A test build forces it on any x86.
#if defined(LB_ZEN_AVX512) || (defined(LB_INT16_GEMM) && defined(LB_FORCE_WINOGRAD))
constexpr bool kUsesWinograd = true;
#else
constexpr bool kUsesWinograd = false;
#endif

// The pairs of columns in each of the two parts.
constexpr int winograd_lines(int columns) { return columns / 2 / 3; }

// The inputs of a run, of at most 256, that are above a limit in size.
class LargeInputs {
 public:
  LB_INLINE LargeInputs(const int16_t* codes, int columns, int16_t limit) {
    // One 16-bit sum vectorizes best: its high byte counts them, and its low byte adds their columns. A run's norm
    // allows at most three, so it cannot wrap.
    for (uint16_t at = 0; at < uint16_t(columns); ++at)
      tally_ += codes[at] > limit || codes[at] < int16_t(-limit) ? uint16_t(256 + at) : uint16_t{0};
  }

  bool several() const { return tally_ >= 512; }
  // Of the only one, or 0 if there is none.
  int column() const { return tally_ % 256; }

 private:
  uint16_t tally_ = 0;
};

// An input and a weight must add up within 16 bits. Real activations often have one input in a run that is too large,
// and a coarser scale would add 40% to a model's error. So it is clamped, and its excess is multiplied directly.
struct InputCorrections {
  uint32_t sum;  // of a0 a1
  int excess_line;
  int16_t excess[2];

  LB_INLINE void compute(int16_t* codes, int columns, int large_column, int16_t limit) {
    const int16_t given = codes[large_column];
    codes[large_column] = std::clamp<int16_t>(given, int16_t(-limit), limit);
    excess_line = large_column / 2;
    excess[large_column % 2] = int16_t(given - codes[large_column]);
    excess[1 - large_column % 2] = 0;
    uint32_t products = 0;
    for (int at = 0, count = 2 * winograd_lines(columns); at < count; ++at)
      products += uint32_t(codes[at] * codes[count + at]);
    sum = products;
  }
};

// For each row of a panel, the sum of w0 w1 over a run.
struct WeightCorrections {
  Bits sums[kTileVectors];

  void compute(const char* lines, int columns) {
    const int count = winograd_lines(columns) * kTileVectors;
    Bits own[kTileVectors][1] = {};
    for (int first = 0; first < count; first += kTileVectors) {
      LB_UNROLL
      for (int vector = 0; vector < kTileVectors; ++vector) {
        const char* at = lines + size_t(first + vector) * sizeof(Bits);
        add_pairs(own[vector], load_as<Bits>(at), {load_as<Bits>(at + size_t(count) * sizeof(Bits))});
      }
    }
    std::memcpy(sums, own, sizeof sums);
  }
};

// sum += (a0 + w1)(a1 + w0), for the two shorts of each lane.
LB_INLINE void add_winograd_pairs(Bits& sum, Bits a0, Bits a1, Bits w0, Bits w1) {
#if defined(LB_INT16_GEMM) && defined(__AVX512VNNI__)
  // In one statement, so that GCC cannot start so many additions that it spills.
  Bits left, right;
  asm volatile("vpaddw %3, %6, %1\n\tvpaddw %4, %5, %2\n\tvpdpwssd %2, %1, %0"
               : "+v"(sum), "=&v"(left), "=&v"(right)
               : "v"(a0), "v"(a1), "v"(w0), "v"(w1));
#else
  Bits own[] = {sum};
  add_pairs(own, (Bits)((Shorts)a0 + (Shorts)w1), {(Bits)((Shorts)a1 + (Shorts)w0)});
  sum = own[0];
#endif
}

}  // namespace lb::cpu

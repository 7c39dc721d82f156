// Dot products of integers. Each 32-bit lane has several weights of one output, and all lanes meet the same inputs.
#pragma once

#include "cpu/simd.h"

namespace lb::cpu {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));

// x86 multiplies 16-bit integers at up to twice the rate of floats, with no widening first. NEON would gain nothing.
#if defined(LB_AVX2) || (defined(LB_AVX512) && defined(__AVX512BW__) && !defined(LB_EMULATE_AVX512))
#define LB_INT16_GEMM

// sums[i] += the products of each lane's two shorts in `a` and b[i]. As in Tile, GCC would otherwise shuffle and spill
// the sums.
template <int Count>
LB_INLINE void add_pairs(Bits (&sums)[Count], Bits a, const Bits (&b)[Count]) {
#if defined(LB_AVX512) && defined(__AVX512VNNI__)
  LB_UNROLL
  for (int at = 0; at < Count; ++at) asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums[at]) : "v"(a), "v"(b[at]));
#elif defined(LB_AVX2) && defined(__AVXVNNI__)
  LB_UNROLL
  for (int at = 0; at < Count; ++at) asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums[at]) : "x"(a), "x"(b[at]));
#else
  static_assert(Count % 2 == 0);
  LB_UNROLL
  for (int at = 0; at < Count; at += 2) {
    // Zen 3 is quicker with two products before their additions, and a tile leaves only one register to spare.
    Bits spare, reused = a;
    asm volatile("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
                 : "+&v"(sums[at]), "+&v"(sums[at + 1]), "=&v"(spare), "+&v"(reused)
                 : "v"(b[at]), "v"(b[at + 1]));
  }
#endif
}
#endif

// Dot<Width> adds products of weights of so many bits with inputs from -127 to 127. A sum may take eight calls of
// `add`, and `total` then gives its value. Weights of 4 bits are unsigned, and those of 8 are stored plus kByteOffset.

#if (defined(LB_AVX512) && defined(__AVX512VNNI__) && !defined(LB_EMULATE_AVX512)) || \
    (defined(LB_AVX2) && defined(__AVXVNNI__))

constexpr int kByteOffset = 128;  // the instruction wants one side unsigned
constexpr int kIntegerTileRows = 6;

template <int Width>
struct Dot {
  static LB_INLINE void add(Bits& sum, Bits weights, Bits inputs) {
    // As in Tile, GCC would otherwise shuffle and spill the sums.
#ifdef LB_AVX512
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#else
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#endif
  }
  static LB_INLINE Bits total(Bits sum) { return sum; }
};

#elif defined(LB_INT16_GEMM)

constexpr int kByteOffset = 0;
constexpr int kIntegerTileRows = 4;

#ifdef LB_AVX2
LB_INLINE Shorts multiply_pairs(Bits a, Bits b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
LB_INLINE Bits pair_sums(Shorts a) { return (Bits)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi16(1)); }
LB_INLINE Bits times_sign(Bits a, Bits of) { return (Bits)_mm256_sign_epi8((__m256i)a, (__m256i)of); }
#else
LB_INLINE Shorts multiply_pairs(Bits a, Bits b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
LB_INLINE Bits pair_sums(Shorts a) { return (Bits)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi16(1)); }
LB_INLINE Bits times_sign(Bits a, Bits of) { return (Bits)((Bytes)of < 0 ? -(Bytes)a : (Bytes)a); }
#endif

// Pairs of products are summed in 16 bits. Those of nibbles can stay there; a byte's sign moves onto the input, since
// offset bytes would overflow.
template <int Width>
struct Dot {
  static LB_INLINE void add(Bits& sum, Bits weights, Bits inputs) {
    if constexpr (Width == 4) {
      sum = (Bits)((Shorts)sum + multiply_pairs(weights, inputs));
    } else {
      sum += pair_sums(multiply_pairs(times_sign(weights, weights), times_sign(inputs, weights)));
    }
    asm volatile("" : "+v"(sum));  // or GCC reorders the additions, and spills
  }
  static LB_INLINE Bits total(Bits sum) { return Width == 4 ? pair_sums((Shorts)sum) : sum; }
};

#else

constexpr int kByteOffset = 0;
constexpr int kIntegerTileRows = 4;

template <int Width>
struct Dot {
  static LB_INLINE void add(Bits& sum, Bits weights, Bits inputs) {
#if defined(__ARM_FEATURE_DOTPROD)
    sum = vdotq_s32(sum, (int8x16_t)weights, (int8x16_t)inputs);
#elif defined(LB_NEON)
    const int8x16_t a = (int8x16_t)weights, b = (int8x16_t)inputs;
    sum = vpadalq_s16(sum, vpaddq_s16(vmull_s8(vget_low_s8(a), vget_low_s8(b)), vmull_high_s8(a, b)));
#else
    const auto low_bytes = [](Bits value) { return (Shorts)((Words)value << 8 & 0xff00ff00) >> 8; };
    const Words pairs =
        (Words)(low_bytes(weights) * low_bytes(inputs) + ((Shorts)weights >> 8) * ((Shorts)inputs >> 8));
    sum += ((Bits)(pairs << 16) >> 16) + ((Bits)pairs >> 16);
#endif
  }
  static LB_INLINE Bits total(Bits sum) { return sum; }
};

#endif

}  // namespace lb::cpu

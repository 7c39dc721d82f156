// Dot products of integers. Each 32-bit lane has several weights of one output, and all lanes meet the same inputs.
#pragma once

#include <array>

#include "cpu/simd.h"

namespace lb::cpu {

using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedShorts = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(4 * kLanes)));

// x86 multiplies 16-bit integers at up to twice the rate of floats, with no widening first. NEON would gain nothing.
#if defined(LB_AVX2) || (defined(LB_AVX512) && defined(__AVX512BW__) && !defined(LB_EMULATE_AVX512))
#define LB_INT16_GEMM
#endif

// Zen 4 and 5, even for a compiler that does not know them: only AMD has SSE4a.
#if defined(LB_INT16_GEMM) && defined(__AVX512VNNI__) && defined(__SSE4A__)
#define LB_ZEN_AVX512
#endif

LB_INLINE Vec magnitude(Vec value) { return (Vec)((Bits)value & 0x7fffffff); }

// The signed integer of `Width` bits at this index of each word, as a float.
template <int Width>
LB_INLINE Vec signed_field(Bits words, int index) {
  return __builtin_convertvector((Bits)((Words)words << (32 - Width - index * Width)) >> (32 - Width), Vec);
}

// table[byte] for each byte, which is below 16.
LB_INLINE Bits look_up(const int8_t (&table)[16], Bits indices) {
#if defined(LB_AVX2)
  return (Bits)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_as<__m128i>(table)), (__m256i)indices);
#elif defined(LB_INT16_GEMM)
  return (Bits)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, load_as<__m128i>(table)), (__m512i)indices);
#elif defined(LB_NEON)
  return (Bits)vqtbl1q_s8(vld1q_s8(table), (uint8x16_t)indices);
#else
  auto bytes = bit_cast<std::array<int8_t, sizeof(Bits)> >(indices);
  for (int8_t& byte : bytes) byte = table[byte];
  return bit_cast<Bits>(bytes);
#endif
}

// The sum of each two neighboring products of an unsigned byte of `a` and a signed byte of `b`.
#if defined(LB_AVX2)
LB_INLINE Shorts multiply_pairs(Bits a, Bits b) { return (Shorts)_mm256_maddubs_epi16((__m256i)a, (__m256i)b); }
#elif defined(LB_INT16_GEMM)
LB_INLINE Shorts multiply_pairs(Bits a, Bits b) { return (Shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b); }
#endif

// sums[i] += the products of each lane's two shorts in `a` and b[i]. As in Tile, GCC would otherwise shuffle and spill
// the sums.
template <int Count>
LB_INLINE void add_pairs(Bits (&sums)[Count], Bits a, const Bits (&b)[Count]) {
#if defined(LB_NEON)
  LB_UNROLL
  for (int at = 0; at < Count; ++at) {
    const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b[at];
    sums[at] += vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right));
  }
#elif !defined(LB_INT16_GEMM)
  const auto low = [](Bits pairs) { return (Bits)((Words)pairs << 16) >> 16; };
  for (int at = 0; at < Count; ++at) sums[at] += low(a) * low(b[at]) + (a >> 16) * (b[at] >> 16);
#elif defined(LB_AVX512) && defined(__AVX512VNNI__)
  LB_UNROLL
  for (int at = 0; at < Count; ++at) asm volatile("vpdpwssd %2, %1, %0" : "+v"(sums[at]) : "v"(a), "v"(b[at]));
#elif defined(LB_AVX2) && defined(__AVXVNNI__)
  LB_UNROLL
  for (int at = 0; at < Count; ++at) asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums[at]) : "x"(a), "x"(b[at]));
#else
  if constexpr (Count % 2 != 0) {
    Bits products;
    asm("vpmaddwd %2, %1, %0" : "=v"(products) : "v"(a), "v"(b[Count - 1]));
    sums[Count - 1] = (Bits)((Words)sums[Count - 1] + (Words)products);
  }
  LB_UNROLL
  for (int at = 0; at + 1 < Count; at += 2) {
    // Zen 3 is quicker with two products before their additions, and a tile leaves only one register to spare.
    Bits spare, reused = a;
    asm volatile("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
                 : "+&v"(sums[at]), "+&v"(sums[at + 1]), "=&v"(spare), "+&v"(reused)
                 : "v"(b[at]), "v"(b[at + 1]));
  }
#endif
}

// Dot<Width> adds products of weights of so many bits with inputs from -127 to 127. A sum may take eight calls of
// `add`, and `total` then gives its value. Weights of 8 bits are stored plus kByteOffset. Those of 4 are from 0 to 15,
// or from -12 to 12 plus an offset. A sum's `start` takes an offset off: `low` is for the first two of a lane's bytes,
// and `high` for the others.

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
  static LB_INLINE int32_t start(uint32_t low, uint32_t high) { return int32_t(low + high); }
  static LB_INLINE Bits total(Bits sum) { return sum; }
};

#elif defined(LB_INT16_GEMM)

constexpr int kByteOffset = 0;
constexpr int kIntegerTileRows = 4;

#ifdef LB_AVX2
LB_INLINE Bits pair_sums(Shorts a) { return (Bits)_mm256_madd_epi16((__m256i)a, _mm256_set1_epi16(1)); }
LB_INLINE Bits times_sign(Bits a, Bits of) { return (Bits)_mm256_sign_epi8((__m256i)a, (__m256i)of); }
#else
LB_INLINE Bits pair_sums(Shorts a) { return (Bits)_mm512_madd_epi16((__m512i)a, _mm512_set1_epi16(1)); }
LB_INLINE Bits times_sign(Bits a, Bits of) { return (Bits)((Bytes)of < 0 ? -(Bytes)a : (Bytes)a); }
#endif

// Pairs of products are summed in 16 bits. Those of nibbles can stay there; a byte's sign moves onto the input, since
// offset bytes would overflow.
template <int Width>
struct Dot {
  static LB_INLINE void add(Bits& sum, Bits weights, Bits inputs) {
    if constexpr (Width == 4) {
      sum = (Bits)((UnsignedShorts)sum + (UnsignedShorts)multiply_pairs(weights, inputs));  // it may wrap on the way
    } else {
      sum += pair_sums(multiply_pairs(times_sign(weights, weights), times_sign(inputs, weights)));
    }
    asm volatile("" : "+v"(sum));  // or GCC reorders the additions, and spills
  }
  static LB_INLINE int32_t start(uint32_t low, uint32_t high) {
    return int32_t(Width == 4 ? (low & 0xffff) | high << 16 : low + high);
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
  static LB_INLINE int32_t start(uint32_t low, uint32_t high) { return int32_t(low + high); }
  static LB_INLINE Bits total(Bits sum) { return sum; }
};

#endif

}  // namespace lb::cpu

// One thin vector type. The compiler's vector extensions give the arithmetic; only fused multiply-add and the f16
// conversions need an instruction set's own words.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>

#include "graph/numbers.h"

#if defined(LB_EMULATE_AVX512)
#include "test/emulated_avx512.h"
#define LB_AVX512
#elif defined(__AVX512F__)
#include <immintrin.h>
#define LB_AVX512
#elif defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#include <immintrin.h>
#define LB_AVX2
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LB_NEON
#endif

#define LB_INLINE inline __attribute__((always_inline))
#define LB_UNROLL _Pragma("GCC unroll 32")

namespace lb::cpu {

#if defined(LB_AVX512)
constexpr char kInstructionSet[] = "avx512";
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(LB_AVX2)
constexpr char kInstructionSet[] = "avx2";
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(LB_NEON)
constexpr char kInstructionSet[] = "neon";
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr char kInstructionSet[] = "portable";
constexpr int kLanes = 4, kRegisters = 16;
#endif

constexpr int kCacheLine = 64;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = int32_t __attribute__((vector_size(4 * kLanes)));

template <class T>
LB_INLINE T load_as(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
LB_INLINE void store_as(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <size_t Bytes>
LB_INLINE void prefetch(const void* start) {
  LB_UNROLL
  for (size_t line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(static_cast<const char*>(start) + line);
}

// Subtracting zero changes no value, -0 included, so this compiles to a plain broadcast.
LB_INLINE Vec splat(float value) { return value - Vec{}; }
LB_INLINE Vec load(const float* from) { return load_as<Vec>(from); }
LB_INLINE void store(float* to, Vec value) { store_as(to, value); }

// Where `b` is NaN, these give NaN. GCC would compare and blend, in two instructions, where `a` is a constant.
#if defined(LB_AVX2)
LB_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
LB_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
LB_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
LB_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

#if defined(LB_AVX512)
LB_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
LB_INLINE Vec load(const F16* from) { return _mm512_maskz_cvtph_ps(0xffff, load_as<__m256i>(from)); }
LB_INLINE void store_in_range(F16* to, Vec value) { store_as(to, _mm512_maskz_cvtps_ph(0xffff, value, 0)); }
#elif defined(LB_AVX2)
LB_INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
LB_INLINE Vec load(const F16* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
LB_INLINE void store_in_range(F16* to, Vec value) { store_as(to, _mm256_cvtps_ph(value, 0)); }
#elif defined(LB_NEON)
LB_INLINE Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
LB_INLINE Vec load(const F16* from) { return vcvt_f32_f16(load_as<float16x4_t>(from)); }
LB_INLINE void store_in_range(F16* to, Vec value) { store_as(to, vcvt_f16_f32(value)); }
#else
LB_INLINE Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Vec load(const F16* from) { return Vec{widen(from[0]), widen(from[1]), widen(from[2]), widen(from[3])}; }
inline void store_in_range(F16* to, Vec value) {
  for (int lane = 0; lane < kLanes; ++lane) to[lane] = narrow(value[lane]);
}
#endif

// kLanes unsigned bytes, a lane each; and half as many, whose low halves fill the first lanes and high halves the rest.
#if defined(LB_AVX512) && !defined(LB_EMULATE_AVX512)
LB_INLINE Bits load_bytes(const void* from) { return (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, load_as<__m128i>(from)); }
LB_INLINE Bits load_nibbles(const void* from) {
  const Bits twice = (Bits)_mm512_maskz_cvtepu8_epi32(0xffff, _mm_set1_epi64x(load_as<int64_t>(from)));
  return twice >> Bits{0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4} & 15;
}
#elif defined(LB_AVX2)
LB_INLINE Bits load_bytes(const void* from) {
  return (Bits)_mm256_cvtepu8_epi32(_mm_set_epi64x(0, load_as<int64_t>(from)));
}
LB_INLINE Bits load_nibbles(const void* from) {
  return (load_as<int32_t>(from) + Bits{}) >> Bits{0, 8, 16, 24, 4, 12, 20, 28} & 15;
}
#else
LB_INLINE Bits load_bytes(const void* from) {
  using Narrow = uint8_t __attribute__((vector_size(kLanes)));
  return __builtin_convertvector(load_as<Narrow>(from), Bits);
}
inline Bits load_nibbles(const void* from) {
  Bits lanes;
  for (int lane = 0; lane < kLanes; ++lane) {
    lanes[lane] = static_cast<const uint8_t*>(from)[lane % (kLanes / 2)] >> lane / (kLanes / 2) * 4 & 15;
  }
  return lanes;
}
#endif

// Saturates, as narrow does.
LB_INLINE void store(F16* to, Vec value) {
  store_in_range(to, min(splat(kLargestF16), max(splat(-kLargestF16), value)));
}

template <class Combine>
LB_INLINE float reduce_lanes(Vec value, Combine combine) {
  float lanes[kLanes];
  store(lanes, value);
  LB_UNROLL
  for (int half = kLanes / 2; half > 0; half /= 2) {
    LB_UNROLL
    for (int lane = 0; lane < half; ++lane) lanes[lane] = combine(lanes[lane], lanes[lane + half]);
  }
  return lanes[0];
}

LB_INLINE float sum_lanes(Vec value) {
  return reduce_lanes(value, [](float a, float b) { return a + b; });
}

LB_INLINE float max_lane(Vec value) {
  return reduce_lanes(value, [](float a, float b) { return a > b ? a : b; });
}

constexpr float kLog2E = 1.44269504088896341f;

// 2^x to about one part in ten million. Below 2^-100 it is exactly 0, which masks rely on and which keeps slow
// subnormal numbers out of later products. NaN stays NaN.
LB_INLINE Vec exp2(Vec x) {
  const Vec bounded = min(splat(126), max(splat(-101), x));
  const Vec rounder = splat(0x1.8p23f + 127);  // adding it leaves the biased exponent in the low bits
  const Vec shifted = bounded + rounder;
  const Vec fraction = bounded - (shifted - rounder);
  Vec series = splat(1.5403530e-4f);  // ln(2)^n / n!
  for (float term : {1.3333558e-3f, 9.6181291e-3f, 5.5504109e-2f, 2.4022651e-1f, 6.9314718e-1f, 1.0f}) {
    series = fma(series, fraction, splat(term));
  }
  const Vec power = (Vec)(((Bits)shifted & 0xff) << 23);
  return x < splat(-100) ? Vec{} : series * power;
}

}  // namespace lb::cpu

// The formats that weights and the cache are stored in, and a little integer arithmetic.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "graph/require.h"
#include "llmbench.h"

namespace lb {

template <class T>
constexpr T ceil_div(T value, int unit) {
  return (value + T(unit) - 1) / T(unit);
}

template <class T>
constexpr T round_up(T value, int unit) {
  return ceil_div(value, unit) * T(unit);
}

template <class To, class From>
inline To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

struct F16 {
  uint16_t bits;
};

struct BF16 {
  uint16_t bits;
};

constexpr float kLargestF16 = 65504.0f;

inline float widen(float value) { return value; }

inline float widen(BF16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

inline float widen(F16 value) {
  const uint32_t magnitude = value.bits & 0x7fffu;
  float size = bit_cast<float>((magnitude << 13) + (112u << 23));
  if (magnitude < 0x400u) size = float(magnitude) * 0x1p-24f;
  if (magnitude >= 0x7c00u) size = magnitude == 0x7c00u ? INFINITY : NAN;
  return value.bits & 0x8000u ? -size : size;
}

// Rounds to the nearest, ties to even. It saturates, since one infinite key would turn a whole sequence into NaN.
inline F16 narrow(float value) {
  if (std::isnan(value)) return {0x7e00};
  const float size = std::fmin(std::fabs(value), kLargestF16);
  const uint32_t bits = bit_cast<uint32_t>(size);
  const uint32_t magnitude = size < 0x1p-14f ? uint32_t(std::nearbyint(size * 0x1p24f))
                                             : (bits - (112u << 23) + 0xfffu + (bits >> 13 & 1)) >> 13;
  return {uint16_t(magnitude | (std::signbit(value) ? 0x8000u : 0u))};
}

inline BF16 narrow_to_bf16(float value) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  return {uint16_t(std::isnan(value) ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16)};
}

// With no early exit and no floats, so that it is vectorized.
template <class T>
bool all_finite(const T* values, size_t count) {
  using Word = std::conditional_t<sizeof(T) == 4, uint32_t, uint16_t>;
  constexpr Word kExponent = sizeof(T) == 4 ? 0x7f800000 : std::is_same_v<T, F16> ? 0x7c00 : 0x7f80;
  Word highest = 0;
  for (size_t at = 0; at < count; ++at) highest = std::max<Word>(highest, bit_cast<Word>(values[at]) & kExponent);
  return highest != kExponent;
}

// Calls `use` with a value of the type that `format` names.
template <class Use>
decltype(auto) with_type(int format, Use&& use) {
  require(format == LB_F32 || format == LB_F16 || format == LB_BF16, "unknown number format");
  if (format == LB_F16) return use(F16{});
  if (format == LB_BF16) return use(BF16{});
  return use(float{});
}

}  // namespace lb

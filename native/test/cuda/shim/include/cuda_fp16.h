#pragma once

#include "device_functions.h"

struct __half {
  lb::F16 value;
};

struct alignas(4) __half2 {
  __half x, y;
};

inline float __half2float(__half half) { return lb::widen(half.value); }

// Unlike lb::narrow, it overflows to infinity.
inline __half __float2half_rn(float value) {
  if (fabsf(value) >= 65520) return {{uint16_t(value < 0 ? 0xfc00 : 0x7c00)}};
  return {lb::narrow(value)};
}

inline __half2 __floats2half2_rn(float low, float high) { return {__float2half_rn(low), __float2half_rn(high)}; }

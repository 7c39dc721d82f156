#pragma once

#include "device_functions.h"

struct __nv_bfloat16 {
  lb::BF16 value;
};

struct alignas(4) __nv_bfloat162 {
  __nv_bfloat16 x, y;
};

inline float __bfloat162float(__nv_bfloat16 half) { return lb::widen(half.value); }
inline __nv_bfloat16 __float2bfloat16_rn(float value) { return {lb::narrow_to_bf16(value)}; }

inline __nv_bfloat162 __floats2bfloat162_rn(float low, float high) {
  return {__float2bfloat16_rn(low), __float2bfloat16_rn(high)};
}

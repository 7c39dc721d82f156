// How values become small integers, and the one form in which 4-bit weights reach a back end.
#pragma once

#include <algorithm>

#include "graph/numbers.h"

namespace lb {

// Adding this leaves a small float, rounded to the nearest integer, in the low bits. Unlike a cast, it is safe for NaN.
constexpr float kIntegerRounder = 0x1.8p23f;

// NaN if any value is, and so has the largest bits.
inline float largest_magnitude(const float* values, int count) {
  int32_t largest = 0;
  for (int at = 0; at < count; ++at) largest = std::max(largest, bit_cast<int32_t>(values[at]) & 0x7fffffff);
  return bit_cast<float>(largest);
}

// The power of two that puts the largest of the values in f16's top octave; NaN if one is not finite.
inline float scale_for_f16(const float* values, int count) {
  const int biased_exponent = bit_cast<int32_t>(largest_magnitude(values, count)) >> 23;
  return biased_exponent == 255 ? NAN : bit_cast<float>(std::max(biased_exponent - 15, 1) << 23);
}

// The width of a quantized format's codes; 0 for floats.
constexpr int code_bits(int format) { return format == LB_INT8 ? 8 : format == LB_INT4 ? 4 : 0; }

// Writes codes from -127 to 127, and gives the scale that they are multiples of.
inline float round_to_int8(const float* values, int count, int8_t* codes) {
  const float scale = std::max(largest_magnitude(values, count), 0x1p-100f) / 127, inverse = 1 / scale;
  for (int at = 0; at < count; ++at) codes[at] = int8_t(bit_cast<int32_t>(values[at] * inverse + kIntegerRounder));
  return scale;
}

// One token's keys or values in one head, as unsigned codes: value = code * scale + zero.
struct CacheScale {
  CacheScale(const float* values, int count, int bits) : top(float((1 << bits) - 1)) {
    const auto [least, most] = std::minmax_element(values, values + count);
    const bool finite = std::isfinite(largest_magnitude(values, count));
    scale = narrow(finite ? (*most - *least) / top : NAN);
    zero = narrow(*least);
  }

  void encode(const float* values, int count, uint8_t* codes) const {
    const float step = std::max(0x1p-100f, widen(scale)), start = widen(zero);
    for (int at = 0; at < count; ++at) {
      const float code = std::min(std::max((values[at] - start) / step, 0.0f), top);
      codes[at] = uint8_t(bit_cast<int32_t>(code + kIntegerRounder));
    }
  }

  float top;
  F16 scale, zero;
};

// Whole rows of a 4-bit matrix: weight = (code - zero) * scale, with a zero and a scale for each group of columns.
struct Int4Rows {
  // The codes of columns 8 * index on, from the low end.
  uint32_t word(int row, int index) const { return words[size_t(row) * word_stride + size_t(index)]; }
  int zero(int row, int group) const { return zeros[size_t(row) * group_stride + size_t(group)]; }
  float scale(int row, int group) const { return scales[size_t(row) * group_stride + size_t(group)]; }

  int first_row, rows;
  const uint32_t* words;
  const uint8_t* zeros;
  const float* scales;
  size_t word_stride, group_stride;
  const int32_t* order;  // the input that each column multiplies; null if they are in order
};

inline void widen_row(const lb_slab& slab, const void* data, int row, float* to) {
  with_type(slab.format, [&](auto type) {
    const auto* from = static_cast<const decltype(type)*>(data);
    const size_t columns = size_t(slab.columns);
    if (slab.transposed) {
      for (size_t at = 0; at < columns; ++at) to[at] = widen(from[at * size_t(slab.rows) + size_t(row)]);
    } else {
      for (size_t at = 0; at < columns; ++at) to[at] = widen(from[size_t(row) * columns + at]);
    }
  });
}

}  // namespace lb

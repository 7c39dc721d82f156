#include "cpu/rowwise.h"

#include "cpu/simd.h"

namespace lb::cpu {
namespace {

// `term` takes a float or a Vec.
template <class Term>
float mean_of(const float* values, int width, Term term) {
  Vec even{}, odd{};
  int at = 0;
  for (; at + 2 * kLanes <= width; at += 2 * kLanes) {
    even += term(load(values + at));
    odd += term(load(values + at + kLanes));
  }
  float sum = sum_lanes(even + odd);
  for (; at < width; ++at) sum += term(values[at]);
  return sum / float(width);
}

}  // namespace

// The plain loops here have no sum to reorder, so the compiler vectorizes them.

void add_to(float* total, const float* delta, int width, float scale) {
  for (int at = 0; at < width; ++at) total[at] += scale * delta[at];
}

void scale_by(float* values, int width, float scale) {
  if (scale == 1) return;
  for (int at = 0; at < width; ++at) values[at] *= scale;
}

void normalize(float* out, const float* in, const float* weight, const float* bias, int width, float epsilon) {
  const float mean = bias ? mean_of(in, width, [](auto x) { return x; }) : 0;
  const float variance = mean_of(in, width, [mean](auto x) { return (x - mean) * (x - mean); });
  const float scale = 1 / std::sqrt(variance + epsilon);
  for (int at = 0; at < width; ++at) out[at] = (in[at] - mean) * scale * weight[at];
  if (bias) add_to(out, bias, width);
}

void rope_cos_sin(float* cos_sin, const Rope& rope, const Row& row, bool long_rope) {
  const int pairs = rope.pair_count();
  for (int pair = 0; pair < pairs; ++pair) {
    const float angle = rope_angle(rope, pair, row, long_rope);
    cos_sin[pair] = std::cos(angle) * rope.scale;
    cos_sin[pairs + pair] = std::sin(angle) * rope.scale;
  }
}

void apply_rope(float* __restrict head, const float* __restrict cos_sin, int pair_count) {
  for (int pair = 0; pair < pair_count; ++pair) {
    const float x = head[pair], y = head[pair_count + pair], cosine = cos_sin[pair], sine = cos_sin[pair_count + pair];
    head[pair] = x * cosine - y * sine;
    head[pair_count + pair] = y * cosine + x * sine;
  }
}

}  // namespace lb::cpu

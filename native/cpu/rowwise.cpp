#include "cpu/rowwise.h"

#include "cpu/simd.h"
#include "graph/step.h"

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

// The plain loops here have no sum to reorder, so the compiler vectorises them.

void add_to(float* total, const float* delta, int width) {
  for (int at = 0; at < width; ++at) total[at] += delta[at];
}

void normalize(float* out, const float* in, const float* weight, const float* bias, int width, float epsilon) {
  const float mean = bias ? mean_of(in, width, [](auto x) { return x; }) : 0;
  const float variance = mean_of(in, width, [mean](auto x) { return (x - mean) * (x - mean); });
  const float scale = 1 / std::sqrt(variance + epsilon);
  for (int at = 0; at < width; ++at) out[at] = (in[at] - mean) * scale * weight[at];
  if (bias) add_to(out, bias, width);
}

void rope_angles(float* angles, const Config& config, int position, float theta_scale) {
  const int half = config.head_size / 2;
  for (int index = 0; index < half; ++index) {
    // The angle is rounded to a float, as it was when the model was trained.
    const float angle = float(position) * (config.rope_frequencies[size_t(index)] *
                                           rope_frequency_scale(theta_scale, index, config.head_size));
    angles[index] = std::cos(angle) * config.rope_scale;
    angles[half + index] = std::sin(angle) * config.rope_scale;
  }
}

void rotate(float* __restrict head, const float* __restrict angles, int head_size) {
  const int half = head_size / 2;
  for (int index = 0; index < half; ++index) {
    const float x = head[index], y = head[half + index], cosine = angles[index], sine = angles[half + index];
    head[index] = x * cosine - y * sine;
    head[half + index] = y * cosine + x * sine;
  }
}

}  // namespace lb::cpu

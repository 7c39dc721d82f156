// Kernels that work on one token's row.
#pragma once

#include "graph/step.h"

namespace lb::cpu {

// total += scale * delta
void add_to(float* total, const float* delta, int width, float scale = 1);

void scale_by(float* values, int width, float scale);

// RMSNorm, or LayerNorm if there is a bias. `out` may be `in`.
void normalize(float* out, const float* in, const float* weight, const float* bias, int width, float epsilon);

// Writes a cosine for each of the rope's pairs, then a sine for each.
void rope_cos_sin(float* cos_sin, const Rope& rope, const Row& row, bool long_rope);

// Rotates dimensions i and i + pair_count, for each i below pair_count.
void apply_rope(float* head, const float* cos_sin, int pair_count);

}  // namespace lb::cpu

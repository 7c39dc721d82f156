// Kernels that work on one token's row.
#pragma once

#include "graph/config.h"

namespace lb::cpu {

void add_to(float* total, const float* delta, int width);

// An RMS norm, or a layer norm if there is a bias. `out` may be `in`.
void normalize(float* out, const float* in, const float* weight, const float* bias, int width, float epsilon);

// Writes head_size / 2 cosines, then as many sines.
void rope_angles(float* angles, const Config& config, int position, float theta_scale);

// Turns each pair of dimensions i and i + head_size / 2.
void rotate(float* head, const float* angles, int head_size);

}  // namespace lb::cpu

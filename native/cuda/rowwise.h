// Kernels that treat each row alone. Untyped pointers are to values of the 16-bit `format`.
#pragma once

#include "cuda/device_step.h"

namespace lb::cuda {

struct EmbedArguments {
  float* out;
  const void* tokens;
  const void* positions;  // null with rope
  List<DeviceRow> rows;
  const int* last_samples;
  int width;
  int first_token, token_count;  // that `tokens` has
};

struct NormArguments {
  void* out;
  float* residual;
  const void* delta;  // may be null
  const void* weight;
  const void* bias;  // null for an RMS norm
  int rows, width;
  float epsilon;
};

struct ActivationArguments {
  void* out;
  const void* in;  // if gated, twice as wide as `out`; otherwise it may be `out`
  int rows, width;
  int activation;
  bool gated;
};

struct RopeArguments {
  void* qkv;
  const void* query_norm;  // these two may be null
  const void* key_norm;
  const float* frequencies;  // null for a model without rope
  List<DeviceRow> rows;
  CacheLayer cache;
  int head_count;
  float scale, epsilon;
};

void embed(int format, const EmbedArguments& arguments, cudaStream_t stream);
void add_and_norm(int format, const NormArguments& arguments, cudaStream_t stream);
void activate(int format, const ActivationArguments& arguments, cudaStream_t stream);
void rope_and_cache(int format, const RopeArguments& arguments, cudaStream_t stream);

}  // namespace lb::cuda

// Kernels that treat each row alone. Untyped pointers are to values of the 16-bit `format`.
#pragma once

#include "cuda/device_step.h"

namespace lb::cuda {

struct EmbedArguments {
  float* out;
  const void* tokens;
  const void* positions;  // null unless the model has learned positions
  const void* encoded;    // plane 0 of the encoder cache, if there is one
  List<DeviceRow> rows;
  const int* last_samples;
  int width;
  int first_token, token_count;  // this rank's shard of the vocabulary
  float scale;
};

struct AddEncodedArguments {
  float* residual;
  const void* plane;
  List<DeviceRow> rows;
  int width;
};

struct NormArguments {
  void* out;
  void* in;           // in f32 if it is the residual stream
  const void* delta;  // may be null; only a residual has one
  const void* weight;
  const void* bias;  // null for RMSNorm
  int rows, width;
  float epsilon, delta_scale;
  bool is_residual;
  bool gives_residual;  // `out` is in f32
};

struct ActivationArguments {
  void* out;
  const void* in;  // if gated, twice as wide as `out`; otherwise it may be `out`
  int rows, width;
  int activation;
  bool gated;
};

// A Rope, on the device. Without RoPE, `pair_count` is 0.
struct DeviceRope {
  const float *frequencies, *long_frequencies;
  const int32_t* axes;
  int pair_count;
  float scale;
};

struct RopeArguments {
  void* qkv;
  const void* query_norm;  // these two may be null
  const void* key_norm;
  DeviceRope rope;
  List<DeviceRow> rows;
  KvCacheView cache;
  int cache_group, head_count;
  float epsilon;
};

void embed(int format, const EmbedArguments& arguments, cudaStream_t stream);
void add_encoded(int format, const AddEncodedArguments& arguments, cudaStream_t stream);
void add_and_norm(int format, const NormArguments& arguments, cudaStream_t stream);
void activate(int format, const ActivationArguments& arguments, cudaStream_t stream);
void rope_and_cache(int format, const RopeArguments& arguments, cudaStream_t stream);

}  // namespace lb::cuda

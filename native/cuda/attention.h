// Paged flash attention on tensor cores, for ragged prefill and for split-KV decoding.
#pragma once

#include "cuda/device_step.h"

namespace lb::cuda {

constexpr int kDecodeQueries = 16;  // the rows of one tensor-core tile

// How the kernels for one format and head size want their work cut.
struct AttentionGeometry {
  int prefill_queries;   // the most in a task
  int resident_decodes;  // thread blocks that the whole GPU runs at once
};

struct AttentionArguments {
  void* out;
  const void* qkv;
  CacheLayer cache;
  int group_size, window;
  // What the splits of a decode leave for their merge: [partial][KV head][query], with a head's values in the first.
  float* partial_outputs;
  float* partial_log_sums;
  const AttentionTask* tasks;  // `attend` sets this
};

// Once, before `attend`.
AttentionGeometry prepare_attention(int format, const CacheLayer& cache);

void attend(int format, AttentionArguments arguments, const DeviceStep& step, cudaStream_t stream);

}  // namespace lb::cuda

// Paged flash attention on tensor cores, for ragged prefill and for decoding. Either may be split over keys.
#pragma once

#include "cuda/device_step.h"

namespace lb::cuda {

constexpr int kDecodeQueries = 16;  // the rows of one tensor-core tile

// The most queries that one merge task has.
constexpr int merge_queries(int gqa_ratio) { return gqa_ratio < kDecodeQueries ? gqa_ratio : kDecodeQueries; }

// How the kernels for one format and head size want their work divided.
struct AttentionGeometry {
  int prefill_queries;                      // the most queries in one task
  int resident_prefills, resident_decodes;  // thread blocks that the whole GPU runs at once
};

struct AttentionArguments {
  void* out;
  const void* qkv;
  KvCacheView cache;
  int qkv_width, gqa_ratio, window;
  float scale, softcap;
  const float* sinks;                  // may be null
  const DeviceRow* rows;               // null if attention is causal
  const DeviceSampleRequest* samples;  // null unless `qkv` has only the sampled rows
  // Each split's output and log-sum-exp (LSE), for the merge kernel. Both are [partial][KV head].
  float* partial_outputs;
  float* partial_lse;
  // `attention` sets the rest. The factors are computed on the host, since the kernel has no registers to spare.
  const AttentionTask* tasks = nullptr;
  float softcap_factor = 0, softmax_factor = 0;
};

// Must be called for each cache shape before `attention` is.
AttentionGeometry prepare_attention(int format, const KvCacheView& cache);

void attention(int format, AttentionArguments arguments, const AttentionTasks& tasks, cudaStream_t stream);

}  // namespace lb::cuda

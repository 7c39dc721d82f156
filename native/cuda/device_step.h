// A step and the cache, as kernels see them. Every pointer is into device memory.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

#include "llmbench.h"

namespace lb::cuda {

template <class T>
struct List {
  T* items;
  int count;
};

struct DeviceRow {
  const float* embedding;  // null unless supplied
  int token;               // a carried sample is written here when the row is embedded
  int carried_sample;
  int position;
  int block;  // LB_NONE for a row that only pads the batch
  float rope_theta_scale;
};

struct DeviceSampleRequest {
  lb_sample_request params;
  int row;
  const lb_token_value* biases;
  const int32_t* history;
  lb_token_value* results;  // null for a request that only pads the batch
};

// A tile of one chunk's queries against one split of their keys. Each KV head runs it in a thread block of its own.
// Query heads that share a KV head (GQA) are packed together: query q is head q % gqa_ratio at token q / gqa_ratio.
struct AttentionTask {
  const int32_t* block_table;
  int first_row, start;  // of the chunk; a row that pads the batch starts at -1, and so sees no key
  int first_query;
  int query_count;  // 0 for a task that only pads the list
  int split, split_count;
  int first_partial;  // where split 0 leaves its result, if there are several
};

struct DeviceStep {
  List<DeviceRow> rows;
  List<const DeviceSampleRequest> samples;
  List<const AttentionTask> prefills, decodes;
  List<const AttentionTask> merges;  // one of the tasks of each decode that is split
  List<const lb_block_copy> copies;
};

// One layer's cache: [block][KV head][keys, then values][token][dimension], in 16-bit values.
// If quantized, each run of 16 tokens is their codes, then each one's scale and zero in f16.
struct CacheLayer {
  __host__ __device__ size_t keys_at(int block, int kv_head, int token) const {
    return (size_t(block) * kv_head_count + kv_head) * 2 * keys_to_values() + size_t(token) * head_size;
  }
  __host__ __device__ int keys_to_values() const { return block_size * head_size; }

  __host__ __device__ int code_bytes() const { return head_size * bits / 8; }
  __host__ __device__ int run_bytes() const { return 16 * (code_bytes() + 4); }
  __host__ __device__ int keys_to_value_codes() const { return block_size / 16 * run_bytes(); }
  __host__ __device__ char* run_at(int block, int kv_head, int token) const {
    return static_cast<char*>(data) + (size_t(block) * kv_head_count + kv_head) * 2 * keys_to_value_codes() +
           token / 16 * run_bytes();
  }

  size_t block_bytes() const {
    return size_t(kv_head_count) * 2 * (bits ? keys_to_value_codes() : 2 * keys_to_values());
  }

  void* data;
  int kv_head_count, block_size, head_size;
  int bits;  // 0 unless quantized
};

}  // namespace lb::cuda

// Kernels that only move values about on the device.
#pragma once

#include "cuda/device_step.h"

namespace lb::cuda {

struct ConvertArguments {
  void* to;          // [rows, columns]
  const void* from;  // the same, or [columns, rows] if transposed
  int rows, columns;
  bool transposed;
};

// Row i of `to` becomes the row of `from` that request i samples from.
struct GatherArguments {
  void* to;
  const void* from;
  List<const DeviceSampleRequest> samples;
  int row_bytes;
};

// Column i of `to` becomes column order[i] of `from`, in 16-bit values.
struct ReorderArguments {
  void* to;
  const void* from;
  const int* order;
  int rows, width;
};

// Concatenates the ranks' vocabulary shards of each row of logits.
struct ConcatLogitsArguments {
  float* to;
  const float* from;  // [rank][row], in rows of `shard_stride`
  int rows, stride;
  int vocab_size, shard_size, shard_stride;
};

struct BlockCopyArguments {
  void* cache;
  List<const lb_block_copy> copies;
  size_t block_bytes;
};

void convert(int to_format, int from_format, const ConvertArguments& arguments, cudaStream_t stream);
void gather_sampled_rows(const GatherArguments& arguments, cudaStream_t stream);
void reorder_columns(const ReorderArguments& arguments, cudaStream_t stream);
void concat_logits(const ConcatLogitsArguments& arguments, cudaStream_t stream);
void copy_blocks(const BlockCopyArguments& arguments, cudaStream_t stream);

}  // namespace lb::cuda

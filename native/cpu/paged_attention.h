#pragma once

#include "cpu/tensors.h"
#include "cpu/thread_pool.h"

namespace lb::cpu {

// The cache and attention over it, whatever its values are stored as.
class PagedAttention {
 public:
  virtual ~PagedAttention() = default;

  virtual void allocate(int block_count) = 0;
  // Makes the step's block copies.
  virtual void begin_step(const Step& step) = 0;
  // Whether rows can be cached by different threads at once. Heads always can.
  virtual bool caches_rows_apart() const = 0;
  virtual void cache_row(RowSpan qkv, int row, int layer, int kv_head) = 0;
  virtual void run(RowSpan out, RowSpan qkv, int layer) = 0;
};

std::unique_ptr<PagedAttention> make_float_attention(const Config& config, ThreadPool& pool);
std::unique_ptr<PagedAttention> make_quantized_attention(const Config& config, ThreadPool& pool);

}  // namespace lb::cpu

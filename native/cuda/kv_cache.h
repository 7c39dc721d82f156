#pragma once

#include "cuda/device_step.h"
#include "cuda/runtime.h"
#include "graph/backend.h"

namespace lb::cuda {

// The pool of blocks that all cache groups share. A block holds one group's layers, one after another.
class KvCache {
 public:
  explicit KvCache(const Config& config);

  void allocate(int block_count) { pool_.reserve(block_bytes_ * size_t(block_count)); }
  // A group's shape, with no data.
  KvCacheView shape(int group) const;
  KvCacheView view(CacheLayer layer) const;
  void copy_blocks(List<const lb_block_copy> copies, const Stream& stream) const;

 private:
  const Config& config_;
  size_t block_bytes_ = 0;  // what the largest group needs
  DeviceMemory pool_;
};

}  // namespace lb::cuda

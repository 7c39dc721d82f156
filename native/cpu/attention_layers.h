#pragma once

#include <deque>
#include <optional>

#include "cpu/paged_attention.h"
#include "cpu/prefaulter.h"

namespace lb::cpu {

// The KV cache's pool of blocks, and the ops that prepare heads for it, write it and attend over it.
class AttentionLayers {
 public:
  AttentionLayers(const Config& config, ThreadPool& pool);

  // A block takes no memory until it is about to be written, or is among the next few.
  void allocate(int block_count);
  // It also makes the step's block copies.
  void begin_step(const Step& step);
  void end_step();

  void mean_squares(const MeanSquaresOp& op);
  void rope_and_cache(const RopeAndCacheOp& op);
  void attention(const AttentionOp& op);

 private:
  void fault_in_new_blocks();
  // Plans attention and tabulates RoPE for all of the step's rows or for the sampled ones, unless that is done.
  void prepare(bool on_sampled_rows);
  void transform_head(float* head, int row, const RopeAndCacheOp& op, bool is_key, int index) const;

  const Config& config_;
  ThreadPool& pool_;
  std::vector<std::unique_ptr<PagedAttention>> groups_;
  Pages cache_;
  std::optional<IdlePrefaulter> prefaulter_;
  size_t block_bytes_ = 0;
  size_t touched_bytes_ = 0;       // nothing has been written to the cache beyond this
  std::deque<FloatRows> cos_sin_;  // by rope
  const Step* step_ = nullptr;
  const std::vector<Row>* rows_ = nullptr;  // that have been prepared for
};

}  // namespace lb::cpu

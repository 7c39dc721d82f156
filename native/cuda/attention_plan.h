#pragma once

#include <vector>

#include "cuda/attention.h"

namespace lb::cuda {

// Divides a step's attention into tasks that fill the GPU evenly. One plan serves every layer of a cache group.
class AttentionPlan {
 public:
  AttentionPlan(const Config& config, int cache_group, AttentionGeometry geometry);

  // For a CUDA graph, `padded_rows` is its batch size. Every chunk then gets decode tasks, and the task lists are
  // padded to lengths that depend on that size alone. Otherwise it is 0.
  void build(const std::vector<DeviceChunk>& chunks, int padded_rows);

  // Bounds over every step that the config allows. They cover a second plan, for the sampled rows alone.
  size_t max_tasks() const;
  size_t max_partials() const;  // for each KV head

  std::vector<AttentionTask> prefills, decodes, merges;

 private:
  int keys_seen(const AttentionTask& task) const;
  int64_t keys_seen(const std::vector<AttentionTask>& tasks) const;
  void split(std::vector<AttentionTask>& tasks, size_t index, int count);
  void split_decodes();
  void split_prefills();
  int max_decodes(int rows) const;
  int max_merges(int rows) const;

  const Config& config_;
  const int group_index_;
  const CacheGroup& group_;
  const AttentionGeometry geometry_;
  const int tasks_per_decode_;
  const int decodes_per_wave_, prefills_per_wave_;
  int partials_ = 0;
};

}  // namespace lb::cuda

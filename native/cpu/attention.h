#pragma once

#include "cpu/attention_segment.h"
#include "cpu/paged_attention.h"

namespace lb::cpu {

// Paged flash attention over a ragged step: cuts the work into tasks, and merges their segments.
template <class T>
class Attention final : public PagedAttention {
 public:
  Attention(const Config& config, ThreadPool& pool);

  void allocate(int block_count) override { cache_.allocate(block_count); }
  void begin_step(const Step& step) override;
  bool caches_rows_apart() const override { return kCodeBits<T> != 4; }
  void cache_row(RowSpan qkv, int row, int layer, int kv_head) override;
  void run(RowSpan out, RowSpan qkv, int layer) override;

 private:
  // Query rows of one KV head in one chunk. Row r is query head r % group of the chunk's token r / group, so the
  // heads of a group share each read of the cache.
  struct Queries {
    const Chunk* chunk;
    int head, first, count;
  };

  // A long context among few others is split, a segment a task. Those tasks save their rows from `saved` on.
  struct Task {
    Queries queries;
    Range segments;
    int saved;  // LB_NONE if the task has all of the segments
  };

  // Rows of partial results.
  struct Results {
    std::vector<Partial> partials;
    std::vector<float> weighted;

    void resize(int rows, int head_size);
  };

  struct Scratch {
    std::vector<float> queries;
    Results segment, total;
  };

  void plan(int window);
  Range visible(const Queries& queries, int row) const;
  Range visible(const Queries& queries) const;
  float* query_in(RowSpan rows, const Queries& queries, int row) const;
  void run_task(int index, RowSpan out, RowSpan qkv, int layer, Scratch& scratch);
  void attend(int task, int segment, int layer, const float* queries, Partial* partials, float* weighted) const;
  void merge_rows(Results& total, const Results& next, int first, int count) const;
  void write_out(RowSpan out, const Queries& queries, const Results& total) const;

  const Config& config_;
  KvCache<T> cache_;
  ThreadPool& pool_;
  const Step* step_ = nullptr;
  int window_ = 0;  // that the plan was made for
  std::vector<Queries> all_queries_;
  std::vector<Task> tasks_, splits_;
  Results saved_;
  std::vector<Scratch> scratch_;
};

}  // namespace lb::cpu

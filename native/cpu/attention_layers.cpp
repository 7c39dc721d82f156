#include "cpu/attention_layers.h"

#include "cpu/rowwise.h"
#include "graph/numbers.h"
#include "graph/quantization.h"

namespace lb::cpu {
namespace {

// These bound the KV cache memory that is faulted in before it is needed.
constexpr int kMaxPagesAhead = 16, kMaxTokensAhead = 1024;

}  // namespace

AttentionLayers::AttentionLayers(const Config& config, ThreadPool& pool) : config_(config), pool_(pool) {
  for (const CacheGroup& group : config.cache_groups) {
    const auto make = group.format == LB_INT16  ? make_int16_attention
                      : code_bits(group.format) ? make_quantized_attention
                                                : make_float_attention;
    groups_.push_back(make(config, int(groups_.size()), pool));
    block_bytes_ = std::max(block_bytes_, groups_.back()->block_bytes());
  }
  for (const Rope& rope : config.ropes) cos_sin_.emplace_back(2 * rope.pair_count());
}

void AttentionLayers::allocate(int block_count) {
  require(block_bytes_ <= (SIZE_MAX / 2) / size_t(block_count), "the cache is too large");
  prefaulter_.reset();
  cache_ = Pages(block_bytes_ * size_t(block_count));
  prefaulter_.emplace(cache_);
  touched_bytes_ = 0;
  for (const auto& group : groups_) group->attach(cache_.data(), block_bytes_);
}

void AttentionLayers::begin_step(const Step& step) {
  step_ = &step;
  rows_ = nullptr;
  prefaulter_->begin_step();
  fault_in_new_blocks();
  for (const auto [from, to] : step.copies) {
    std::copy_n(cache_.data() + size_t(from) * block_bytes_, block_bytes_, cache_.data() + size_t(to) * block_bytes_);
  }
}

void AttentionLayers::end_step() {
  const size_t wanted = block_bytes_ * groups_.size() * size_t(kMaxTokensAhead / config_.block_size);
  prefaulter_->end_step(round_up(touched_bytes_, kHugePage),
                        touched_bytes_ + std::min<size_t>(wanted, kMaxPagesAhead * kHugePage));
}

// A huge page's first touch can take milliseconds in a VM, while the other threads wait. New blocks are handed out in
// ascending order, so all threads touch the next few pages together.
void AttentionLayers::fault_in_new_blocks() {
  const Step& step = *step_;
  int last = 0;
  for (const lb_block_copy& copy : step.copies) last = std::max(last, copy.to);
  for (const Row& row : step.rows) {
    for (int group = 0; group < int(groups_.size()); ++group) {
      last = std::max(last, step.chunks[row.chunk].block_table(group)[row.cache_position / config_.block_size]);
    }
  }
  const size_t end = size_t(last + 1) * block_bytes_, first = touched_bytes_;
  if (end <= first) return;
  const int batch_bytes = std::min(pool_.size(), kMaxPagesAhead) * kHugePage;
  touched_bytes_ = std::min(cache_.size(), first + round_up(end - first, batch_bytes));
  pool_.run(int(ceil_div(touched_bytes_ - first, kHugePage)),
            [&](int page, int) { cache_.data()[first + size_t(page) * kHugePage] = 0; });
}

void AttentionLayers::prepare(bool on_sampled_rows) {
  const std::vector<Row>& rows = on_sampled_rows ? step_->sampled_rows : step_->rows;
  const std::vector<Chunk>& chunks = on_sampled_rows ? step_->sampled_chunks : step_->chunks;
  if (rows_ == &rows) return;
  rows_ = &rows;
  for (const auto& group : groups_) group->plan(chunks, rows);
  for (size_t rope = 0; rope < cos_sin_.size(); ++rope) {
    const RowSpan cos_sin = cos_sin_[rope].resize(int(rows.size()));
    for_each_row(pool_, cos_sin.rows, [&](int index) {
      rope_cos_sin(cos_sin.row(index), config_.ropes[rope], rows[index], chunks[rows[index].chunk].long_rope);
    });
  }
}

void AttentionLayers::mean_squares(const MeanSquaresOp& op) {
  const CacheGroup& group = config_.cache_groups[op.cache_group];
  const RowSpan qkv = rows_of(*op.qkv), out = resized(*op.out, qkv.rows);
  for_each_row(pool_, qkv.rows, [&](int row) {
    out.row(row)[0] = mean_square(qkv.row(row), group.query_width()) / float(config_.ranks);
    out.row(row)[1] = mean_square(qkv.row(row) + group.query_width(), group.kv_width()) / float(config_.ranks);
  });
}

// Applies the norm, RoPE and a 4-bit cache's rotation to query or key head `index`.
void AttentionLayers::transform_head(float* head, int row, const RopeAndCacheOp& op, bool is_key, int index) const {
  const CacheGroup& group = config_.cache_groups[op.cache.group];
  Norm norm{op.epsilon, FloatVector::data(is_key ? op.key_norm : op.query_norm), nullptr, op.weight_offset};
  if (norm.weight && op.mean_squares) {
    norm.weight += index * group.head_size;
    norm.apply(head, head, group.head_size, 0, rows_of(*op.mean_squares).row(row)[is_key]);
  } else if (norm.weight) {
    norm.apply(head, head, group.value_size());
  }
  if (op.rope != LB_NONE)
    apply_rope(head + group.latent_size, cos_sin_[op.rope].span().row(row), config_.ropes[op.rope]);
  if (group.format == LB_INT4) hadamard(head, group.head_size);
}

void AttentionLayers::rope_and_cache(const RopeAndCacheOp& op) {
  prepare(op.on_sampled_rows);
  const CacheGroup& group = config_.cache_groups[op.cache.group];
  PagedAttention& attention = *groups_[op.cache.group];
  const RowSpan qkv = rows_of(*op.qkv);
  const int size = group.head_size, kv_heads = op.projections == LB_Q ? 0 : group.kv_head_count;
  const auto cache_head = [&](int row, int head) {
    float raw_key[kMaxHeadSize];
    float* key = qkv.row(row) + group.query_width() + head * size;
    float* value = op.projections == LB_QKV ? key + group.kv_width() : raw_key;
    if (op.projections == LB_QK) std::copy_n(key, size, raw_key);
    if (op.value_norm) Norm{op.epsilon}.apply(value, value, size);
    transform_head(key, row, op, true, head);
    if (group.format == LB_INT4) hadamard(value, size);
    attention.write_cache(row, op.cache.layer, head, key, value);
  };
  const bool by_rows = attention.rows_write_in_parallel();
  for_each_row(pool_, qkv.rows, [&](int row) {
    for (int head = 0; head < group.head_count; ++head)
      transform_head(qkv.row(row) + head * size, row, op, false, head);
    if (op.query_period > 0) {
      const int periods = (*rows_)[row].positions[0] / op.query_period;
      scale_by(qkv.row(row), group.query_width(), 1 + op.query_growth * std::log1p(float(periods)));
    }
    for (int head = 0; by_rows && head < kv_heads; ++head) cache_head(row, head);
  });
  if (by_rows) return;
  pool_.run(kv_heads, [&](int head, int) {
    for (int row = 0; row < qkv.rows; ++row) cache_head(row, head);
  });
}

void AttentionLayers::attention(const AttentionOp& op) {
  prepare(op.on_sampled_rows);
  const RowSpan qkv = rows_of(*op.qkv);
  groups_[op.cache.group]->run(resized(*op.out, qkv.rows), qkv, op);
}

}  // namespace lb::cpu

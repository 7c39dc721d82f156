#include <chrono>
#include <deque>

#include "cpu/attention.h"
#include "cpu/matmul.h"
#include "cpu/rowwise.h"
#include "cpu/sampler.h"

namespace lb::cpu {
namespace {

// Logits are made for this many rows at a time. It bounds their memory, and is enough to amortise reading the head.
constexpr int kLogitRows = 12 * kTileRows;

const PackedMatrix& packed(const Weight& weight) { return static_cast<const PackedMatrix&>(weight); }

RowSpan rows_of(const Activations& activations) { return static_cast<const FloatRows&>(activations).span(); }

RowSpan resized(Activations& activations, int rows) {
  static_cast<FloatRows&>(activations).resize(rows);
  return rows_of(activations);
}

template <class CacheValue>
class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Config& config)
      : config_(config),
        pool_(config.threads),
        cache_(config),
        attention_(config, cache_, pool_),
        angles_(config.head_size),
        logits_(config.vocab_size),
        samplers_(size_t(config.threads), Sampler(config.vocab_size)) {}

  std::unique_ptr<Weight> make_matrix(int rows, int columns, Epilogue epilogue) override {
    return std::make_unique<PackedMatrix>(rows, columns, config_.weight_format, epilogue, arena_, pool_);
  }

  std::unique_ptr<Weight> make_vector(int size) override { return std::make_unique<FloatVector>(size); }

  std::unique_ptr<Activations> make_activations(int width) override { return std::make_unique<FloatRows>(width); }

  void allocate_cache(int block_count) override { cache_.allocate(block_count); }

  bool begin_step(const Step& step) override {
    began_ = Clock::now();
    step_ = &step;
    tokens_.clear();
    for (const Row& row : step.rows) tokens_.push_back(row.token);
    for (const Chunk& chunk : step.chunks) {
      // A sequence whose sample failed is about to be ended, so any valid token will do for it.
      if (chunk.carried_sample != LB_NONE) {
        tokens_[chunk.first_row + chunk.length - 1] = std::max(last_samples_[chunk.carried_sample], 0);
      }
    }
    for (lb_block_copy copy : step.copies) cache_.copy(copy);
    attention_.begin_step(step);
    if (!config_.uses_rope()) return true;
    const RowSpan angles = resized(angles_, int(step.rows.size()));
    for_each_row(angles.rows, [&](int index) {
      const Row& row = step.rows[index];
      rope_angles(angles.row(index), config_, row.position, row.rope_theta_scale);
    });
    return true;
  }

  void end_step() override { pool_.rest(); }

  void embed(Activations& out, const Weight& tokens, const Weight* positions) override {
    const RowSpan rows = resized(out, int(step_->rows.size()));
    const int width = config_.hidden_size;
    for_each_row(rows.rows, [&](int index) {
      const Row& row = step_->rows[index];
      std::fill_n(rows.row(index), width, 0.0f);
      if (row.embedding) {
        add_to(rows.row(index), row.embedding, width);
      } else {
        packed(tokens).add_row_to(rows.row(index), tokens_[index]);
      }
      if (positions) packed(*positions).add_row_to(rows.row(index), row.position);
    });
  }

  void add_and_norm(Activations& out, Activations& residual, const Activations* delta, Affine norm) override {
    const RowSpan sums = rows_of(residual), normed = resized(out, sums.rows);
    for_each_row(sums.rows, [&](int row) {
      if (delta) add_to(sums.row(row), rows_of(*delta).row(row), config_.hidden_size);
      normalize(normed.row(row), sums.row(row), FloatVector::data(norm.weight), FloatVector::data(norm.bias),
                config_.hidden_size, config_.norm_epsilon);
    });
  }

  void project(Activations& out, const Activations& in, Affine linear) override {
    multiply(resized(out, rows_of(in).rows), rows_of(in), packed(*linear.weight), FloatVector::data(linear.bias),
             config_.activation, pool_);
  }

  void rotate_and_cache(Activations& qkv, int layer, const Weight* query_norm, const Weight* key_norm) override {
    const RowSpan rows = rows_of(qkv);
    const int size = config_.head_size;
    for_each_row(rows.rows, [&](int index) {
      for (int head = 0; head < config_.head_count + config_.kv_head_count; ++head) {
        float* values = rows.row(index) + head * size;
        const float* norm = FloatVector::data(head < config_.head_count ? query_norm : key_norm);
        if (norm) normalize(values, values, norm, nullptr, size, config_.norm_epsilon);
        if (config_.uses_rope()) rotate(values, angles_.span().row(index), size);
      }
      const Row& row = step_->rows[index];
      for (int head = 0; head < config_.kv_head_count; ++head) {
        const float* key = rows.row(index) + config_.query_width() + head * size;
        cache_.write(step_->chunks[row.chunk], layer, head, row.position, key, key + config_.kv_width());
      }
    });
  }

  void attend(Activations& out, const Activations& qkv, int layer) override {
    attention_.run(resized(out, rows_of(qkv).rows), rows_of(qkv), layer);
  }

  void keep_ordered_rows(Activations& activations) override {
    const RowSpan rows = rows_of(activations);
    int kept = 0;
    for (const Order& order : step_->orders) {
      std::memmove(rows.row(kept++), rows.row(step_->last_row(order)), rows.stride * sizeof(float));
    }
    resized(activations, kept);
  }

  void sample(const Activations& hidden, const Weight& head) override {
    const RowSpan rows = rows_of(hidden);
    std::vector<lb_token_value> results(size_t(step_->result_count));
    for (int first = 0, parts = ceil_div(rows.rows, kLogitRows); parts > 0; --parts) {
      const RowSpan logits = resized(logits_, ceil_div(rows.rows - first, parts));
      multiply(logits, rows.slice(first, logits.rows), packed(head), nullptr, config_.activation, pool_);
      pool_.run(logits.rows, [&](int row, int thread) {
        const Order& order = step_->orders[first + row];
        samplers_[thread].sample(logits.row(row), order, tokens_[step_->last_row(order)], &results[order.first_result]);
      });
      first += logits.rows;
    }
    last_samples_.clear();
    for (const Order& order : step_->orders) last_samples_.push_back(results[order.first_result].token);
    uncollected_.push_back({std::move(results), Clock::now() - began_});
  }

  double collect(lb_token_value* results) override {
    const Finished oldest = std::move(uncollected_.front());
    uncollected_.pop_front();
    std::copy(oldest.results.begin(), oldest.results.end(), results);
    return oldest.duration.count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Finished {
    std::vector<lb_token_value> results;
    std::chrono::duration<double, std::milli> duration;
  };

  // A row is too little work to hand to another core, so they go a few at a time.
  template <class Body>
  void for_each_row(int rows, const Body& body) {
    constexpr int kRowsPerTask = 4;
    pool_.run(ceil_div(rows, kRowsPerTask), [&](int task, int) {
      for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
    });
  }

  const Config& config_;
  ThreadPool pool_;
  Arena arena_;
  KvCache<CacheValue> cache_;
  Attention<CacheValue> attention_;
  FloatRows angles_, logits_;
  std::vector<Sampler> samplers_;
  const Step* step_ = nullptr;
  std::vector<int> tokens_, last_samples_;
  Clock::time_point began_;
  std::deque<Finished> uncollected_;
};

}  // namespace
}  // namespace lb::cpu

namespace lb {

std::unique_ptr<Backend> make_backend(const Config& config) {
  if (config.cache_format == LB_F32) return std::make_unique<cpu::CpuBackend<float>>(config);
  require(config.cache_format == LB_F16, "the CPU keeps its cache in f16 or f32");
  return std::make_unique<cpu::CpuBackend<F16>>(config);
}

const char* kernel_name() { return cpu::kInstructionSet; }

double free_device_memory() { throw std::invalid_argument("the CPU's library has no device"); }

void check_device(int, int) { throw std::invalid_argument("the CPU's library has no device"); }

}  // namespace lb

#include <chrono>
#include <deque>

#include "cpu/moe.h"
#include "cpu/paged_attention.h"
#include "cpu/rowwise.h"
#include "cpu/sampler.h"
#include "cpu/thread_communicator.h"

namespace lb::cpu {
namespace {

// Logits are made for this many rows at a time. It bounds their memory, and is enough to amortise reading the head.
constexpr int kLogitRows = 12 * kTileRows;

RowSpan rows_of(const Activations& activations) { return static_cast<const FloatRows&>(activations).span(); }

RowSpan resized(Activations& activations, int rows) { return static_cast<FloatRows&>(activations).resize(rows); }

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Config& config)
      : config_(config),
        own_tokens_(config.tokens_of(config.rank)),
        communicator_(static_cast<ThreadCommunicator*>(config.communicator)),
        workspace_(config),
        pool_(workspace_.pool),
        attention_((config.cache_bits ? make_quantized_attention : make_float_attention)(config, pool_)),
        moe_(config),
        angles_(config.head_size),
        logits_(config.rank == 0 ? config.vocab_size : own_tokens_.count),
        samplers_(config.rank == 0 ? size_t(config.threads) : 0, Sampler(config.vocab_size)) {}

  std::unique_ptr<Weight> make_matrix(int rows, int columns, MatrixKind kind) override {
    if (kind.experts > 0) return std::make_unique<MatrixStack>(rows, columns, kind, workspace_);
    return cpu::make_matrix(rows, columns, kind.epilogue, kind.bits, workspace_);
  }

  std::unique_ptr<Weight> make_vector(int size) override { return std::make_unique<FloatVector>(size); }

  std::unique_ptr<Activations> make_activations(int width) override { return std::make_unique<FloatRows>(width); }

  void allocate_cache(int block_count) override { attention_->allocate(block_count); }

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
    attention_->begin_step(step);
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
        if (config_.rank == 0) add_to(rows.row(index), row.embedding, width);
      } else if (own_tokens_.holds(tokens_[index])) {
        matrix(tokens).add_row_to(rows.row(index), tokens_[index] - own_tokens_.first);
      }
      if (positions) matrix(*positions).add_row_to(rows.row(index), row.position);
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
    matrix(*linear.weight).multiply(resized(out, rows_of(in).rows), rows_of(in), FloatVector::data(linear.bias));
  }

  void moe(Activations& out, const Activations& in, const Experts& experts) override {
    moe_.mix(resized(out, rows_of(in).rows), rows_of(in), experts);
  }

  // Each rank sums some of the columns for all, in the ranks' order.
  void all_reduce(Activations& part) override {
    const int width = config_.hidden_size, ranks = config_.ranks;
    const auto edge = [&](int64_t rank) { return int(width * rank / ranks); };
    const int first = edge(config_.rank), count = edge(config_.rank + 1) - first;
    const RowSpan own = rows_of(part);
    communicator_->meet(config_.rank, own, [&](auto part_of) {
      for (int row = 0; row < own.rows; ++row) {
        float* sums = part_of(0).row(row) + first;
        for (int rank = 1; rank < ranks; ++rank) add_to(sums, part_of(rank).row(row) + first, count);
        for (int rank = 1; rank < ranks; ++rank) std::copy_n(sums, count, part_of(rank).row(row) + first);
      }
    });
  }

  void rope_and_cache(Activations& qkv, int layer, const Weight* query_norm, const Weight* key_norm) override {
    const RowSpan rows = rows_of(qkv);
    const int size = config_.head_size;
    const bool rows_apart = attention_->caches_rows_apart();
    for_each_row(rows.rows, [&](int index) {
      for (int head = 0; head < config_.head_count + config_.kv_head_count; ++head) {
        float* values = rows.row(index) + head * size;
        const float* norm = FloatVector::data(head < config_.head_count ? query_norm : key_norm);
        if (norm) normalize(values, values, norm, nullptr, size, config_.norm_epsilon);
        if (config_.uses_rope()) rotate(values, angles_.span().row(index), size);
      }
      for (int head = 0; rows_apart && head < config_.kv_head_count; ++head)
        attention_->cache_row(rows, index, layer, head);
    });
    if (rows_apart) return;
    pool_.run(config_.kv_head_count, [&](int head, int) {
      for (int index = 0; index < rows.rows; ++index) attention_->cache_row(rows, index, layer, head);
    });
  }

  void attend(Activations& out, const Activations& qkv, int layer) override {
    attention_->run(resized(out, rows_of(qkv).rows), rows_of(qkv), layer);
  }

  void select_sampled_rows(Activations& activations) override {
    const RowSpan rows = rows_of(activations);
    int kept = 0;
    for (const SampleRequest& request : step_->samples) {
      std::memmove(rows.row(kept++), rows.row(step_->last_row(request)), rows.stride * sizeof(float));
    }
    resized(activations, kept);
  }

  void sample(const Activations& hidden, const Weight& head) override {
    const RowSpan rows = rows_of(hidden);
    std::vector<lb_token_value> results(size_t(step_->result_count));
    for (int first = 0, parts = ceil_div(rows.rows, kLogitRows); parts > 0; --parts) {
      const RowSpan logits = resized(logits_, ceil_div(rows.rows - first, parts));
      matrix(head).multiply(logits, rows.slice(first, logits.rows), nullptr);
      if (communicator_) gather(logits);
      pool_.run(config_.rank == 0 ? logits.rows : 0, [&](int row, int thread) {
        const SampleRequest& request = step_->samples[first + row];
        samplers_[thread].sample(logits.row(row), request, tokens_[step_->last_row(request)],
                                 &results[request.first_result]);
      });
      first += logits.rows;
    }
    last_samples_.clear();
    for (const SampleRequest& request : step_->samples) last_samples_.push_back(results[request.first_result].token);
    if (communicator_) {
      communicator_->meet(config_.rank, last_samples_.data(), [&](auto samples_of) {
        if (config_.rank > 0) std::copy_n(samples_of(0), last_samples_.size(), last_samples_.begin());
      });
    }
    uncollected_.push_back({std::move(results), Clock::now() - began_});
  }

  double collect(lb_token_value* results) override {
    const Finished oldest = std::move(uncollected_.front());
    uncollected_.pop_front();
    if (config_.rank == 0) std::copy(oldest.results.begin(), oldest.results.end(), results);
    return oldest.duration.count();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Finished {
    std::vector<lb_token_value> results;
    std::chrono::duration<double, std::milli> duration;
  };

  // Puts every rank's logits after the first's.
  void gather(RowSpan logits) {
    communicator_->meet(config_.rank, logits, [&](auto logits_of) {
      for (int row = 0; config_.rank > 0 && row < logits.rows; ++row) {
        std::copy_n(logits.row(row), own_tokens_.count, logits_of(0).row(row) + own_tokens_.first);
      }
    });
  }

  // A row is too little work to hand to another core, so they go a few at a time.
  template <class Body>
  void for_each_row(int rows, const Body& body) {
    constexpr int kRowsPerTask = 4;
    pool_.run(ceil_div(rows, kRowsPerTask), [&](int task, int) {
      for (int row = task * kRowsPerTask; row < std::min(rows, (task + 1) * kRowsPerTask); ++row) body(row);
    });
  }

  const Config& config_;
  const Span own_tokens_;
  ThreadCommunicator* const communicator_;
  Workspace workspace_;
  ThreadPool& pool_;
  const std::unique_ptr<PagedAttention> attention_;
  Moe moe_;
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

std::unique_ptr<Backend> make_backend(const Config& config) { return std::make_unique<cpu::CpuBackend>(config); }

std::unique_ptr<Communicator> make_communicator(int ranks) { return std::make_unique<cpu::ThreadCommunicator>(ranks); }

const char* kernel_name() { return cpu::kInstructionSet; }

double free_device_memory(int) { throw std::invalid_argument("the CPU's library has no device"); }

void check_device(int, int) { throw std::invalid_argument("the CPU's library has no device"); }

}  // namespace lb

#include <chrono>
#include <deque>

#include "cpu/activation.h"
#include "cpu/attention_layers.h"
#include "cpu/encoder.h"
#include "cpu/gated_delta.h"
#include "cpu/latent.h"
#include "cpu/moe.h"
#include "cpu/plain_matrix.h"
#include "cpu/rowwise.h"
#include "cpu/sampler.h"
#include "cpu/thread_communicator.h"

namespace lb::cpu {
namespace {

// Logits are made for this many rows at a time. It bounds their memory, and is enough to amortize reading the head.
constexpr int kLogitRows = 12 * kTileRows;

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Config& config)
      : config_(config),
        vocab_shard_(config.vocab_shard(config.rank)),
        communicator_(static_cast<ThreadCommunicator*>(config.communicator)),
        workspace_(config.threads),
        pool_(workspace_.pool),
        encoder_(make_encoder_kernels(config, pool_)),
        attention_(config, pool_),
        gated_delta_(config.state, pool_),
        moe_(pool_),
        logits_(config.rank == 0 ? config.vocab_size : vocab_shard_.count),
        samplers_(config.rank == 0 ? size_t(config.threads) : 0, Sampler(config.vocab_size)) {}

  std::unique_ptr<Weight> make_matrix(const MatrixSpec& spec) override {
    if (spec.plain) return std::make_unique<PlainMatrix>(spec, workspace_.arena);
    if (spec.experts > 0) return std::make_unique<ExpertMatrices>(spec, workspace_);
    return cpu::make_matrix(spec, workspace_);
  }

  std::unique_ptr<Weight> make_vector(int size) override { return std::make_unique<FloatVector>(size); }

  std::unique_ptr<Activations> make_activations(int width) override { return std::make_unique<FloatRows>(width); }

  void run_on_host(int count, const std::function<void(int)>& task) override {
    pool_.run(count, [&](int index, int) { task(index); });
  }

  void allocate_cache(int block_count) override {
    attention_.allocate(block_count);
    gated_delta_.allocate(config_.state_slots);
  }

  EncoderKernels& encoder() override { return *encoder_; }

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
    attention_.begin_step(step);
    return true;
  }

  void end_step() override {
    pool_.rest();
    attention_.end_step();
  }

  void embed(const EmbedOp& op) override {
    const RowSpan rows = resized(*op.out, int(step_->rows.size()));
    const int width = width_of(*op.out);
    const bool is_first = op.stand_in_token == LB_NONE;
    for_each_row(pool_, rows.rows, [&](int index) {
      const Row& row = step_->rows[index];
      float* values = rows.row(index);
      std::fill_n(values, width, 0.0f);
      const bool is_given = row.encoder_slot != LB_NONE || row.embedding;
      const int token = is_given ? op.stand_in_token : tokens_[index];
      if (is_given && is_first) {
        if (config_.rank == 0)
          add_to(values, row.embedding ? row.embedding : rows_of(*op.encoded).row(row.encoder_slot), width);
      } else if (vocab_shard_.holds(token)) {
        const int own = token - vocab_shard_.first;
        is_first ? matrix(*op.table).add_row_to(values, own) : plain_matrix(*op.table).read_row(values, own);
        scale_by(values, width, op.token_scale);
      }
      if (op.position_table) matrix(*op.position_table).add_row_to(values, row.positions[0]);
      scale_by(values, width, op.scale);
    });
  }

  void add_encoded(const AddEncodedOp& op) override {
    const RowSpan rows = rows_of(*op.residual);
    for (int index = 0; index < rows.rows; ++index) {
      const int slot = step_->rows[index].encoder_slot;
      if (slot != LB_NONE) add_to(rows.row(index), rows_of(*op.plane).row(slot), width_of(*op.plane));
    }
  }

  void norm(const NormOp& op) override {
    const RowSpan in = rows_of(*op.in), out = resized(*op.out, in.rows);
    const int width = width_of(*op.in), size = op.group_size ? op.group_size : width;
    const Norm norm{op.epsilon, FloatVector::data(op.weight), FloatVector::data(op.bias), op.weight_offset, op.scale};
    for_each_row(pool_, in.rows, [&](int row) {
      if (op.delta) add_to(in.row(row), rows_of(*op.delta).row(row), width, op.delta_scale);
      for (int at = 0; at < width; at += size) norm.apply(out.row(row) + at, in.row(row) + at, size);
    });
  }

  void add(const AddOp& op) override {
    const RowSpan residual = rows_of(*op.residual), delta = rows_of(*op.delta);
    const int width = width_of(*op.residual);
    const float* gain = FloatVector::data(op.gain);
    for_each_row(pool_, residual.rows, [&](int row) {
      if (!gain) add_to(residual.row(row), delta.row(row), width);
      for (int at = 0; gain && at < width; ++at) residual.row(row)[at] += gain[at] * delta.row(row)[at];
      if (op.scale) scale_by(residual.row(row), width, *FloatVector::data(op.scale));
    });
  }

  void gate(const GateOp& op) override {
    const RowSpan rows = rows_of(*op.buffer), gates = rows_of(*op.gate);
    const int width = width_of(*op.buffer);
    for_each_row(pool_, rows.rows, [&](int row) {
      if (width_of(*op.gate) > 1)
        return apply_gate(rows.row(row), gates.row(row) + op.first_column, width, op.activation);
      const float given = *gates.row(row);
      scale_by(rows.row(row), width, op.activation == LB_IDENTITY ? given : activate(splat(given), op.activation)[0]);
    });
  }

  void copy(const CopyOp& op) override {
    const RowSpan in = rows_of(*op.in), out = resized(*op.out, in.rows);
    const int width = width_of(*op.in);
    const float low = op.min ? *FloatVector::data(op.min) : -INFINITY,
                high = op.max ? *FloatVector::data(op.max) : INFINITY;
    for_each_row(pool_, in.rows, [&](int row) {
      std::transform(in.row(row), in.row(row) + width, out.row(row) + op.first_column,
                     [low, high](float value) { return std::min(std::max(value, low), high); });
    });
  }

  void linear(const LinearOp& op) override {
    const RowSpan in = rows_of(*op.in);
    matrix(*op.weight).multiply(resized(*op.out, in.rows), in, {FloatVector::data(op.bias), op.activation});
  }

  void moe(const MoeOp& op) override { moe_.run(op); }

  // Each rank sums some of the columns for all, in the ranks' order.
  void all_reduce(Activations& part) override {
    const int width = width_of(part), ranks = config_.ranks;
    const auto edge = [&](int64_t rank) { return int(width * rank / ranks); };
    const int first = edge(config_.rank), count = edge(config_.rank + 1) - first;
    const RowSpan own = rows_of(part);
    communicator_->exchange(config_.rank, own, [&](auto part_of) {
      for (int row = 0; row < own.rows; ++row) {
        float* sums = part_of(0).row(row) + first;
        for (int rank = 1; rank < ranks; ++rank) add_to(sums, part_of(rank).row(row) + first, count);
        for (int rank = 1; rank < ranks; ++rank) std::copy_n(sums, count, part_of(rank).row(row) + first);
      }
    });
  }

  void rope_and_cache(const RopeAndCacheOp& op) override { attention_.rope_and_cache(op); }
  void attention(const AttentionOp& op) override { attention_.attention(op); }
  void mean_squares(const MeanSquaresOp& op) override { attention_.mean_squares(op); }
  void latent_queries(const LatentQueriesOp& op) override { absorb_queries(op, config_, pool_); }
  void latent_values(const LatentValuesOp& op) override { expand_values(op, config_, pool_); }
  void gated_delta(const GatedDeltaOp& op) override { gated_delta_.run(op, *step_); }

  void select_sampled_rows(Activations& activations) override {
    const RowSpan rows = rows_of(activations);
    int kept = 0;
    for (const SampleRequest& request : step_->samples) {
      std::memmove(rows.row(kept++), rows.row(request.row), rows.stride * sizeof(float));
    }
    resized(activations, kept);
  }

  void sample(const SampleOp& op) override {
    const RowSpan rows = rows_of(*op.in).slice(0, int(step_->samples.size()));
    std::vector<lb_token_value> results(size_t(step_->result_count));
    for (int first = 0, parts = ceil_div(rows.rows, kLogitRows); parts > 0; --parts) {
      const RowSpan logits = resized(logits_, ceil_div(rows.rows - first, parts));
      matrix(*op.head).multiply(logits, rows.slice(first, logits.rows), {});
      if (communicator_) gather(logits);
      pool_.run(config_.rank == 0 ? logits.rows : 0, [&](int row, int thread) {
        const SampleRequest& request = step_->samples[first + row];
        scale_by(logits.row(row), config_.vocab_size, op.logit_scale);
        if (op.softcap > 0) softcap(logits.row(row), config_.vocab_size, op.softcap);
        samplers_[thread].sample(logits.row(row), request, tokens_[request.row], &results[request.first_result]);
      });
      first += logits.rows;
    }
    last_samples_.clear();
    for (const SampleRequest& request : step_->samples) last_samples_.push_back(results[request.first_result].token);
    if (communicator_) {
      communicator_->exchange(config_.rank, last_samples_.data(), [&](auto samples_of) {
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

  // Gathers all ranks' logits on the first.
  void gather(RowSpan logits) {
    communicator_->exchange(config_.rank, logits, [&](auto logits_of) {
      for (int row = 0; config_.rank > 0 && row < logits.rows; ++row) {
        std::copy_n(logits.row(row), vocab_shard_.count, logits_of(0).row(row) + vocab_shard_.first);
      }
    });
  }

  const Config& config_;
  const Span vocab_shard_;
  ThreadCommunicator* const communicator_;
  Workspace workspace_;
  ThreadPool& pool_;
  const std::unique_ptr<EncoderKernels> encoder_;
  AttentionLayers attention_;
  GatedDelta gated_delta_;
  Moe moe_;
  FloatRows logits_;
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

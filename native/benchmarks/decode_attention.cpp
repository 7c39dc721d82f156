// Times a back end's decode attention alone, over scattered blocks of random bf16 keys and values, and prints the bytes
// that it reads in a second as JSON.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>

#include "reference/small_model.h"

using namespace lb;
using namespace lb::reference;

namespace {

constexpr int kBlockSize = 32, kLaunches = 10, kTries = 5;

class Bench {
 public:
  Bench(const Config& config, int context)
      : config_(config),
        group_(config_.cache_groups[0]),
        context_(context),
        backend_(start(lb::make_backend, config_)),
        qkv_(backend_->make_activations(group_.qkv_width())),
        attended_(backend_->make_activations(group_.query_width())),
        blocks_(random_.permutation(config.block_count)),
        tokens_(size_t(context), 0) {}

  void fill_cache() {
    qkv_->assign(random_.values(context_ * group_.qkv_width(), 1));
    for (int sequence = 0; sequence < config_.max_sequences; ++sequence) {
      StepData prompt;
      prompt.add_chunk(tokens_, table(sequence), kBlockSize, 0, context_);
      run(prompt, [&] { backend_->rope_and_cache({qkv_.get(), {0, 0}, 0}); });
    }
  }

  // The median.
  double decode_seconds() {
    qkv_->assign(random_.values(config_.max_sequences * group_.qkv_width(), 1));
    StepData decodes;
    for (int sequence = 0; sequence < config_.max_sequences; ++sequence) {
      decodes.add_chunk(tokens_, table(sequence), kBlockSize, context_ - 1, 1);
    }
    const AttentionOp op{attended_.get(), qkv_.get(), {0, 0}, 1 / std::sqrt(double(group_.head_size))};
    std::vector<double> times(kTries);
    for (double& ms : times) {
      ms = run(decodes, [&] {
        for (int launch = 0; launch < kLaunches; ++launch) backend_->attention(op);
      });
    }
    const Values outputs = attended_->values();
    // Each is a mean of values, all of which lie within this range.
    if (!std::all_of(outputs.begin(), outputs.end(), [](float value) { return std::fabs(value) <= 1; })) {
      throw std::runtime_error("attention gave an output that cannot be right");
    }
    std::sort(times.begin(), times.end());
    return times[kTries / 2] / 1000 / kLaunches;
  }

 private:
  const int32_t* table(int sequence) const { return &blocks_[sequence * ceil_div(context_, kBlockSize)]; }

  double run(const StepData& data, const std::function<void()>& ops) {
    Step step;
    step.read(data.view(), config_, {group_.query_width()}, 0);
    backend_->begin_step(step);
    ops();
    backend_->end_step();
    lb_token_value no_results;
    return backend_->collect(&no_results);
  }

  const Config config_;
  const CacheGroup& group_;
  const int context_;
  Random random_{1};
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<Activations> qkv_, attended_;
  const std::vector<int32_t> blocks_, tokens_;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 6) throw std::invalid_argument("usage: decode_attention BATCH CONTEXT HEADS KV_HEADS HEAD_SIZE");
  const int batch = std::atoi(argv[1]), context = std::atoi(argv[2]);
  SmallModel model;
  model.layer_count = 1;
  model.head_count = std::atoi(argv[3]);
  model.kv_head_count = std::atoi(argv[4]);
  model.head_size = std::atoi(argv[5]);
  model.settings.dtype = model.cache_format = LB_BF16;
  model.settings.block_size = kBlockSize;
  model.settings.max_step_tokens = std::max(batch, context);
  model.settings.max_sequences = batch;
  model.settings.max_positions = context;
  model.block_count = batch * ceil_div(context, kBlockSize);
  const Config config = model.config();

  Bench bench(config, context);
  bench.fill_cache();
  const double bytes = 2.0 * sizeof(uint16_t) * config.cache_groups[0].kv_width() * context * batch;
  std::printf("{\"bytesPerS\": %.0f}\n", bytes / bench.decode_seconds());
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

// Times the CPU's attention alone, for an f16 and an int16 cache in turns, over scattered blocks of random keys and
// values. It runs through enough layers that they come from memory.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "reference/small_model.h"

using namespace lb;
using namespace lb::reference;

namespace {

constexpr int kBlockSize = 32, kTries = 7;
constexpr double kCacheBytes = 128e6;

// A step has `queries` tokens at the end of each sequence.
struct Shape {
  int batch, context, queries, heads, kv_heads, head_size;

  double layer_bytes() const { return 2.0 * sizeof(F16) * kv_heads * head_size * context * batch; }
  double layer_flops() const { return 4.0 * heads * head_size * batch * queries * (context - (queries - 1) / 2.0); }
  int layers() const { return std::clamp(int(kCacheBytes / layer_bytes()), 1, 256); }
};

Config make_config(const Shape& shape, int format) {
  SmallModel model;
  model.head_count = shape.heads;
  model.kv_head_count = shape.kv_heads;
  model.head_size = shape.head_size;
  model.cache_format = format;
  model.settings.threads = int(std::thread::hardware_concurrency());
  model.settings.block_size = kBlockSize;
  model.settings.max_step_tokens = shape.batch * shape.context;
  model.settings.max_sequences = shape.batch;
  model.settings.max_positions = shape.context;
  model.block_count = shape.batch * ceil_div(shape.context, kBlockSize);
  Config config = model.config();
  config.cache_groups[0].layer_count = shape.layers();
  return config;
}

class Bench {
 public:
  Bench(const Shape& shape, int format)
      : shape_(shape),
        config_(make_config(shape, format)),
        backend_(start(lb::make_backend, config_)),
        qkv_(backend_->make_activations(config_.cache_groups[0].qkv_width())),
        out_(backend_->make_activations(config_.cache_groups[0].query_width())),
        blocks_(random_.permutation(config_.block_count)) {
    begin_step(shape.context);
    for (int layer = 0; layer < shape.layers(); ++layer) backend_->rope_and_cache({qkv_.get(), {0, layer}});
    begin_step(shape.queries);
    backend_->end_step();
  }

  // It stops early, rather than take more than 50 ms.
  double layer_seconds() {
    const auto began = std::chrono::steady_clock::now();
    std::chrono::duration<double> taken{};
    int layers = 0;
    for (; layers < shape_.layers() && taken.count() < 0.05; ++layers) {
      backend_->attention(
          {out_.get(), qkv_.get(), {0, next_layer_++ % shape_.layers()}, 1 / std::sqrt(shape_.head_size)});
      taken = std::chrono::steady_clock::now() - began;
    }
    backend_->end_step();
    return taken.count() / layers;
  }

 private:
  void begin_step(int length) {
    data_ = {};
    const std::vector<int32_t> tokens(size_t(shape_.context));
    for (int sequence = 0; sequence < shape_.batch; ++sequence) {
      const int32_t* table = &blocks_[sequence * ceil_div(shape_.context, kBlockSize)];
      data_.add_chunk(tokens, table, kBlockSize, shape_.context - length, length);
    }
    step_.read(data_.view(), config_, {1}, 0);
    backend_->begin_step(step_);
    qkv_->assign(random_.values(shape_.batch * length * config_.cache_groups[0].qkv_width(), 2));
  }

  const Shape shape_;
  const Config config_;
  Random random_{1};
  const std::unique_ptr<Backend> backend_;
  const std::unique_ptr<Activations> qkv_, out_;
  const std::vector<int32_t> blocks_;
  StepData data_;
  Step step_;
  int next_layer_ = 0;
};

}  // namespace

int main(int argc, char** argv) try {
  if (argc != 7) throw std::invalid_argument("usage: cpu_attention BATCH CONTEXT QUERIES HEADS KV_HEADS HEAD_SIZE");
  const auto size = [&](int at) { return std::max(std::atoi(argv[at]), 1); };
  const Shape shape{size(1), size(2), std::min(size(3), size(2)), size(4), size(5), size(6)};
  Bench benches[] = {{shape, LB_F16}, {shape, LB_INT16}};
  double seconds[2][kTries];
  for (int turn = 0; turn < 2 * kTries; ++turn) seconds[turn % 2][turn / 2] = benches[turn % 2].layer_seconds();
  for (int format = 0; format < 2; ++format) {
    std::sort(seconds[format], seconds[format] + kTries);
    const double median = seconds[format][kTries / 2];
    std::printf("%5s: %8.1f us a layer, %4.0f GFLOP/s, %5.1f GB/s%s", format ? "int16" : "f16", 1e6 * median,
                shape.layer_flops() / median / 1e9, shape.layer_bytes() / median / 1e9, format ? "\n" : "; ");
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}

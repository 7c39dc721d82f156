// The operations of the forward pass as work on one CUDA stream. Only `collect` waits for it.
#include <algorithm>
#include <map>
#include <string>

#include "cuda/linear.h"
#include "cuda/nccl_communicator.h"
#include "cuda/rowwise.h"
#include "cuda/sampler.h"
#include "cuda/staging.h"
#include "cuda/tensors.h"
#include "cuda/transfers.h"
#include "graph/numbers.h"

namespace lb::cuda {
namespace {

// Logits are made for so many samples at a time. It is enough for the product to be bound by arithmetic.
constexpr int kLogitRows = 256;
// Even on a small model, a larger step runs for longer than the next one takes to launch.
constexpr int kLargestGraph = 512;

int next_graph_size(int rows) { return rows < 8 ? 2 * rows : rows + (rows < 64 ? 8 : rows < 256 ? 16 : 32); }

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Config& config)
      : config_(config),
        format_(config.weight_format),
        logit_stride_(round_up(config.vocab_size, 8)),
        own_tokens_(config.tokens_of(config.rank)),
        shard_stride_(round_up(config.tokens_of(0).count, 64)),  // each rank's share is aligned for cuBLASLt
        communicator_(static_cast<NcclCommunicator*>(config.communicator)),
        stream_(communicator_),
        uploader_(stream_),
        linear_(config, uploader_),
        layer_{nullptr, config.kv_head_count, config.block_size, config.head_size, config.cache_bits},
        plan_(config, prepare_attention(format_, layer_)),
        staging_(config, plan_, stream_) {
    const size_t column_bytes = sizeof(float) * std::min(config.max_sequences, kLogitRows);
    if (communicator_) logit_shards_.reserve(column_bytes * config.ranks * shard_stride_);
    if (config.rank == 0) {
      for (DeviceMemory* rows : {&logits_, &adjusted_logits_, &token_counts_})
        rows->reserve(column_bytes * logit_stride_);
    }
    last_samples_.reserve(sizeof(int) * config.max_sequences);
    partial_lse_.reserve(sizeof(float) * plan_.max_partial_queries());
    partial_outputs_.reserve(partial_lse_.size() * config.head_size);
    if (config.uses_rope()) {
      rope_frequencies_.reserve(sizeof(float) * config.rope_frequencies.size());
      uploader_.write(rope_frequencies_.data(), LB_F32, {0, 0, LB_F32, 0, 1, config.head_size / 2, false},
                      config.rope_frequencies.data());
    }
  }

  ~CudaBackend() override { finish(); }

  void finish() noexcept override {
    graphs_.clear();
    if (communicator_) communicator_->leave(config_.rank);
    cudaStreamSynchronize(stream_);
  }

  std::unique_ptr<Weight> make_matrix(int rows, int columns, MatrixKind kind) override {
    return linear_.make_matrix(rows, columns, kind);
  }

  std::unique_ptr<Weight> make_vector(int size) override { return make_matrix(size, 1, {}); }
  std::unique_ptr<Activations> make_activations(int width) override { return make_rows(format_, width); }
  std::unique_ptr<Activations> make_residual(int width) override { return make_rows(LB_F32, width); }

  void allocate_cache(int block_count) override {
    cache_.reserve(layer_.block_bytes() * block_count * config_.layer_count);
    block_count_ = block_count;
  }

  void capture_graphs(const std::function<void()>& forward) override {
    if (!config_.graphs) return;
    const int largest = std::min({kLargestGraph, config_.max_sequences, config_.max_step_tokens});
    for (int rows = 1;; rows = std::min(next_graph_size(rows), largest)) {
      // A step of nothing but padding. It runs once first, since loading a kernel is not work that can be recorded.
      step_ = staging_.send(Step{}, rows);
      forward();
      stream_.wait();
      graphs_.try_emplace(rows, stream_, forward);
      if (rows == largest) return;
    }
  }

  bool begin_step(const Step& step) override {
    // Each chunk has at most one order, so this many means single tokens that are all sampled from.
    const bool only_decodes = step.samples.size() == step.rows.size();
    const auto graph = only_decodes ? graphs_.lower_bound(int(step.rows.size())) : graphs_.end();
    graph_ = graph == graphs_.end() ? nullptr : &graph->second;
    step_ = staging_.send(step, graph_ ? graph->first : 0);
    copy_blocks({cache_.data(), step_.copies, config_.layer_count, block_count_, layer_.block_bytes()}, stream_);
    return !graph_;
  }

  void end_step() override {
    const auto replay = [this] { graph_->replay(stream_); };
    if (graph_) communicator_ ? communicator_->together(replay) : replay();
    staging_.fetch_results();
  }

  void embed(Activations& out, const Weight& tokens, const Weight* positions) override {
    own(out).rows = step_.rows.count;
    cuda::embed(format_,
                {own(out).memory.data<float>(), data_of(&tokens), data_of(positions), step_.rows,
                 last_samples_.data<int>(), own(out).width, own_tokens_.first, own(tokens).rows},
                stream_);
  }

  void add_and_norm(Activations& out, Activations& residual, const Activations* delta, Affine norm) override {
    const DeviceActivations& sums = own(residual);
    own(out).rows = sums.rows;
    cuda::add_and_norm(format_,
                       {data_of(&out), sums.memory.data<float>(), data_of(delta), data_of(norm.weight),
                        data_of(norm.bias), sums.rows, sums.width, config_.norm_epsilon},
                       stream_);
  }

  void project(Activations& out, const Activations& in, Affine linear) override {
    linear_.project(own(out), own(in), linear);
  }

  void moe(Activations& out, const Activations& in, const Experts& experts) override {
    linear_.moe(own(out), own(in), experts);
  }

  void all_reduce(Activations& part) override {
    const DeviceActivations& rows = own(part);
    communicator_->sum(config_.rank, rows.memory.data(), size_t(rows.rows) * rows.width, rows.format, stream_);
  }

  void rope_and_cache(Activations& qkv, int layer, const Weight* query_norm, const Weight* key_norm) override {
    cuda::rope_and_cache(format_,
                         {data_of(&qkv), data_of(query_norm), data_of(key_norm), rope_frequencies_.data<float>(),
                          step_.rows, cache_of(layer), config_.head_count, config_.rope_scale, config_.norm_epsilon},
                         stream_);
  }

  void attention(Activations& out, const Activations& qkv, int layer) override {
    own(out).rows = step_.rows.count;
    cuda::attention(format_,
                    {data_of(&out), data_of(&qkv), cache_of(layer), config_.group_size(), config_.windows[layer],
                     partial_outputs_.data<float>(), partial_lse_.data<float>(), nullptr},
                    step_, stream_);
  }

  void select_sampled_rows(Activations& rows) override {
    DeviceActivations& kept = own(rows);
    kept.rows = step_.samples.count;
    if (step_.samples.count == step_.rows.count) return;
    // Not in place, where one row could be overwritten before it is read.
    gather_sampled_rows({scratch_.data(), data_of(&rows), step_.samples, int(kept.row_bytes())}, stream_);
    stream_.copy(data_of(&rows), scratch_.data(), kept.rows * kept.row_bytes(), cudaMemcpyDeviceToDevice);
  }

  void sample(const Activations& hidden, const Weight& head) override {
    for (int first = 0; first < step_.samples.count; first += kLogitRows) {
      const int rows = std::min(kLogitRows, step_.samples.count - first);
      make_logits(data_of(&hidden) + first * own(hidden).row_bytes(), rows, own(head));
      if (config_.rank > 0) continue;
      cuda::sample({logits_.data<float>(), adjusted_logits_.data<float>(), token_counts_.data<int>(),
                    List<const DeviceSampleRequest>{step_.samples.items + first, rows}, step_.rows.items,
                    last_samples_.data<int>() + first, config_.vocab_size, logit_stride_},
                   stream_);
    }
    if (communicator_)
      communicator_->broadcast(config_.rank, last_samples_.data<int>(), size_t(step_.samples.count), stream_);
  }

  double collect(lb_token_value* results) override { return staging_.collect(results); }

 private:
  std::unique_ptr<Activations> make_rows(int format, int width) {
    auto rows = std::make_unique<DeviceActivations>(uploader_, format, config_.max_step_tokens, width);
    scratch_.reserve(config_.max_sequences * rows->row_bytes());
    return rows;
  }

  CacheLayer cache_of(int layer) const {
    CacheLayer cache = layer_;
    cache.data = cache_.data() + layer_.block_bytes() * block_count_ * layer;
    return cache;
  }

  void make_logits(const char* hidden, int rows, const DeviceWeight& head) {
    if (!communicator_) return linear_.score(logits_.data<float>(), logit_stride_, hidden, rows, head);
    float* shares = logit_shards_.data<float>();
    const size_t share = size_t(rows) * shard_stride_;
    linear_.score(shares + config_.rank * share, shard_stride_, hidden, rows, head);
    communicator_->gather(config_.rank, shares, share, stream_);
    if (config_.rank > 0) return;
    concat_logits(
        {logits_.data<float>(), shares, rows, logit_stride_, config_.vocab_size, own_tokens_.count, shard_stride_},
        stream_);
  }

  const Config& config_;
  const int format_, logit_stride_;
  const Span own_tokens_;
  const int shard_stride_;
  NcclCommunicator* const communicator_;
  Stream stream_;
  Uploader uploader_;
  LinearLayers linear_;
  const CacheLayer layer_;  // with no data
  AttentionPlan plan_;
  Staging staging_;
  DeviceMemory cache_, rope_frequencies_, partial_outputs_, partial_lse_;
  DeviceMemory logit_shards_, logits_, adjusted_logits_, token_counts_, last_samples_;
  DeviceMemory scratch_;  // gathered rows
  int block_count_ = 0;
  std::map<int, Graph> graphs_;   // by their rows
  const Graph* graph_ = nullptr;  // this step's
  DeviceStep step_{};
};

}  // namespace
}  // namespace lb::cuda

namespace lb {

std::unique_ptr<Backend> make_backend(const Config& config) {
  require((config.weight_format == LB_F16 || config.weight_format == LB_BF16) &&
              config.cache_format == config.weight_format,
          "on a GPU the weights and the cache must both be f16, or both bf16");
  require(config.table_bits == 0, "on a GPU the embedding and the head are not quantized");
  cuda::check(cudaSetDevice(config.rank), "choosing a GPU");
  return std::make_unique<cuda::CudaBackend>(config);
}

std::unique_ptr<Communicator> make_communicator(int ranks) { return std::make_unique<cuda::NcclCommunicator>(ranks); }

const char* kernel_name() {
  static thread_local std::string name;
  try {
    name = "sm_" + std::to_string(10 * cuda::device_attribute(cudaDevAttrComputeCapabilityMajor) +
                                  cuda::device_attribute(cudaDevAttrComputeCapabilityMinor));
  } catch (const std::exception&) {
    return "no GPU";  // the ABI gives this call no status
  }
  return name.c_str();
}

double free_device_memory(int ranks) {
  size_t least = SIZE_MAX;
  // Downwards, which leaves this thread on the first.
  for (int device = ranks - 1; device >= 0; --device) {
    size_t free = 0, total = 0;
    cuda::check(cudaSetDevice(device), "choosing a GPU");
    cuda::check(cudaMemGetInfo(&free, &total), "asking about the GPU's memory");
    least = std::min(least, free);
  }
  return double(least);
}

}  // namespace lb

// The ops of a forward pass, as work on one CUDA stream. Only `collect` waits for it.
#include <algorithm>
#include <deque>
#include <map>
#include <string>

#include "cuda/encoder.h"
#include "cuda/gated_delta.h"
#include "cuda/kv_cache.h"
#include "cuda/linear.h"
#include "cuda/mla.h"
#include "cuda/nccl_communicator.h"
#include "cuda/rowwise.h"
#include "cuda/sampler.h"
#include "cuda/staging.h"
#include "cuda/tensors.h"
#include "cuda/transfers.h"
#include "graph/numbers.h"

namespace lb::cuda {
namespace {

// Logits are computed for this many samples at a time, which is enough for the GEMM to be compute-bound.
constexpr int kLogitRows = 256;
// Even on a small model, a larger step runs for longer than the next one takes to launch.
constexpr int kMaxCudaGraphRows = 512;
// A CUDA graph has only decode tiles, which suit a token and its drafts. A longer chunk would read its keys too often.
constexpr int kMaxCudaGraphChunk = 17;

std::vector<AttentionPlan> make_attention_plans(const Config& config, const KvCache& cache) {
  std::vector<AttentionPlan> plans;
  for (int group = 0; group < int(config.cache_groups.size()); ++group) {
    plans.emplace_back(config, group, prepare_attention(config.dtype, cache.shape(group)));
  }
  return plans;
}

AnyRows any_rows(const Activations* rows) { return {data_of(rows), own(*rows).width, own(*rows).format == LB_F32}; }

HeadRows head_rows(const Activations* rows, int head_stride) { return {data_of(rows), own(*rows).width, head_stride}; }

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Config& config)
      : config_(config),
        dtype_(config.dtype),
        max_logit_rows_(bucket_rows(std::min(config.max_samples, kLogitRows))),
        logit_stride_(round_up(config.vocab_size, 8)),
        vocab_shard_(config.vocab_shard(config.rank)),
        shard_stride_(round_up(config.vocab_shard(0).count, 64)),  // aligns each rank's shard for cuBLASLt
        communicator_(static_cast<NcclCommunicator*>(config.communicator)),
        stream_(communicator_),
        uploader_(stream_),
        linear_(config, uploader_),
        cache_(config),
        plans_(make_attention_plans(config, cache_)),
        staging_(config, plans_, stream_),
        encoder_(config, uploader_, ropes_) {
    const size_t column_bytes = sizeof(float) * max_logit_rows_;
    if (communicator_) logit_shards_.reserve(column_bytes * config.ranks * shard_stride_);
    if (config.rank == 0) {
      for (DeviceMemory* rows : {&logits_, &adjusted_logits_, &token_counts_})
        rows->reserve(column_bytes * logit_stride_);
    }
    last_samples_.reserve(sizeof(int) * config.max_samples);
    for (size_t group = 0; group < plans_.size(); ++group) {
      const size_t bytes = sizeof(float) * plans_[group].max_partials() * config.cache_groups[group].kv_head_count;
      partial_lse_.reserve(bytes);
      partial_outputs_.reserve(bytes * config.cache_groups[group].value_size());
    }
    for (const Rope& rope : config.ropes) {
      ropes_.push_back({upload(rope.frequencies), upload(rope.long_frequencies), upload(rope.axes), rope.pair_count(),
                        rope.pair_distance, rope.scale});
    }
  }

  ~CudaBackend() override { finish(); }

  void finish() noexcept override {
    cuda_graphs_.clear();
    if (communicator_) communicator_->abort(config_.rank);
    cudaStreamSynchronize(stream_);
  }

  std::unique_ptr<Weight> make_matrix(const MatrixSpec& spec) override { return linear_.make_matrix(spec); }
  std::unique_ptr<Weight> make_vector(int size) override {
    return std::make_unique<DeviceVector>(uploader_, size, dtype_);
  }
  std::unique_ptr<Activations> make_activations(int width) override { return make_rows(dtype_, width); }
  std::unique_ptr<Activations> make_residual(int width) override { return make_rows(LB_F32, width); }
  void reserve_workspace(const MoeOp& op) override { linear_.reserve_workspace(op); }
  void reserve_workspace(const Activations& selected) override {
    gathered_.reserve(std::min(config_.max_samples, config_.max_step_tokens) * own(selected).row_bytes());
  }
  void allocate_cache(int block_count) override {
    cache_.allocate(block_count);
    states_.reserve(sizeof(float) * slot_floats() * config_.state_slots);
  }

  void capture_cuda_graphs(const std::function<void()>& forward, const std::function<void()>& sample) override {
    const int largest =
        std::min({kMaxCudaGraphRows, config_.max_sequences, config_.max_samples, config_.max_step_tokens});
    for (int rows = 1;; rows = std::min(bucket_rows(rows + 1), largest)) {
      // A warm-up step of nothing but padding, since loading a kernel cannot be captured. It runs even without CUDA
      // graphs, so that GEMMs are planned at load, and an op that a GPU cannot run is refused then.
      step_ = staging_.send(Step{}, rows);
      forward();
      sample();
      stream_.wait();
      // NCCL's guide warns that capturing the collectives of several GPUs in one process may deadlock.
      if (!config_.cuda_graphs || communicator_) return;
      cuda_graphs_.try_emplace(rows, stream_, forward);
      if (rows == largest) return;
    }
  }

  void warm_up(const Step& step, const std::function<void()>& encode) override {
    step_ = staging_.send(step, 0);
    encoder_.begin_step(step_.encoder_runs);
    encode();
    stream_.wait();
  }

  EncoderKernels& encoder() override { return encoder_; }

  bool begin_step(const Step& step) override {
    const auto is_short = [](const Chunk& chunk) { return chunk.length <= kMaxCudaGraphChunk; };
    const bool only_decodes = step.encoder_runs.empty() && step.samples.size() == step.rows.size() &&
                              std::all_of(step.chunks.begin(), step.chunks.end(), is_short);
    const auto found = only_decodes ? cuda_graphs_.lower_bound(int(step.rows.size())) : cuda_graphs_.end();
    const bool replays = found != cuda_graphs_.end();
    host_step_ = &step;
    sampled_attention_.clear();
    step_ = staging_.send(step, replays ? found->first : 0);
    encoder_.begin_step(step_.encoder_runs);
    cache_.copy_blocks(step_.copies, stream_);
    if (replays) found->second.replay(stream_);
    return !replays;
  }

  void end_step() override { staging_.fetch_results(); }

  void embed(const EmbedOp& op) override {
    require(own(*op.table).bits() == 0 && !(op.position_table && own(*op.position_table).bits()),
            "on a GPU, an embedding cannot be quantized");
    DeviceActivations& out = own(*op.out);
    out.rows = step_.rows.count;
    cuda::embed(dtype_,
                {out.memory.data<float>(), data_of(op.table), data_of(op.position_table), data_of(op.encoded),
                 step_.rows, last_samples_.data<int>(), out.width, vocab_shard_.first, vocab_shard_.count, op.scale,
                 op.token_scale, op.stand_in_token},
                stream_);
  }

  void add_encoded(const AddEncodedOp& op) override {
    const DeviceActivations& residual = own(*op.residual);
    cuda::add_encoded(dtype_, {residual.memory.data<float>(), data_of(op.plane), step_.rows, residual.width}, stream_);
  }

  void norm(const NormOp& op) override {
    const DeviceActivations& in = own(*op.in);
    own(*op.out).rows = in.rows;
    const int size = op.group_size ? op.group_size : in.width;
    add_and_norm(dtype_,
                 {data_of(op.out), data_of(op.in), data_of(op.delta), floats_of(op.weight), floats_of(op.bias),
                  in.rows * (in.width / size), size, op.epsilon, op.delta_scale, op.weight_offset, op.scale,
                  in.format == LB_F32, own(*op.out).format == LB_F32},
                 stream_);
  }

  void linear(const LinearOp& op) override { linear_.linear(op); }
  void moe(const MoeOp& op) override { linear_.moe(op); }

  void add(const AddOp& op) override {
    add_rows(
        dtype_,
        {any_rows(op.residual), any_rows(op.delta), floats_of(op.gain), floats_of(op.scale), own(*op.residual).rows},
        stream_);
  }

  void gate(const GateOp& op) override {
    gate_rows(dtype_, {any_rows(op.buffer), any_rows(op.gate), own(*op.buffer).rows, op.first_column, op.activation},
              stream_);
  }

  void copy(const CopyOp& op) override {
    const int rows = own(*op.out).rows = own(*op.in).rows;
    copy_columns(dtype_,
                 {any_rows(op.out), any_rows(op.in), floats_of(op.min), floats_of(op.max), rows, op.first_column},
                 stream_);
  }

  void all_reduce(Activations& buffer) override {
    const DeviceActivations& rows = own(buffer);
    communicator_->all_reduce(config_.rank, rows.data(), size_t(rows.rows) * rows.width, rows.format, stream_);
  }

  void mean_squares(const MeanSquaresOp& op) override {
    const CacheGroup& group = config_.cache_groups[op.cache_group];
    const int rows = own(*op.out).rows = own(*op.qkv).rows;
    cuda::mean_squares(dtype_,
                       {own(*op.out).memory.data<float>(), data_of(op.qkv), rows, own(*op.qkv).width,
                        group.query_width(), group.kv_width(), config_.ranks},
                       stream_);
  }

  void rope_and_cache(const RopeAndCacheOp& op) override {
    const DeviceActivations& qkv = own(*op.qkv);
    require(qkv.width % 8 == 0, "on a GPU, a row with attention's queries must be a multiple of 8 wide");
    cuda::rope_and_cache(
        dtype_,
        {qkv.data(), floats_of(op.query_norm), floats_of(op.key_norm),
         reinterpret_cast<const float*>(data_of(op.mean_squares)), op.rope == LB_NONE ? DeviceRope{} : ropes_[op.rope],
         step_.rows.items, op.on_sampled_rows ? step_.samples.items : nullptr, cache_.view(op.cache),
         op.on_sampled_rows ? step_.samples.count : step_.rows.count, qkv.width, op.cache.group,
         config_.cache_groups[op.cache.group].head_count, op.projections, op.epsilon, op.weight_offset, op.value_norm,
         op.query_growth, op.query_period},
        stream_);
  }

  void attention(const AttentionOp& op) override {
    const CacheGroup& group = config_.cache_groups[op.cache.group];
    const int width = own(*op.qkv).width;
    require(width % 8 == 0, "on a GPU, a row with attention's queries must be a multiple of 8 wide");
    const int rows = own(*op.out).rows = op.on_sampled_rows ? step_.samples.count : step_.rows.count;
    const bool has_all_rows = rows == step_.rows.count;
    cuda::attention(
        dtype_,
        {data_of(op.out), data_of(op.qkv), cache_.view(op.cache), width, group.gqa_ratio(), group.window,
         float(op.scale), op.softcap, floats_of(op.sinks), group.bidirectional ? step_.rows.items : nullptr,
         has_all_rows ? nullptr : step_.samples.items, partial_outputs_.data<float>(), partial_lse_.data<float>()},
        has_all_rows ? step_.attention[op.cache.group] : sampled_attention(op.cache.group), stream_);
    if (group.format == LB_INT4)
      rotate_heads(dtype_, {own(*op.out).data(), rows * group.head_count, group.head_size}, stream_);
  }

  void latent_queries(const LatentQueriesOp& op) override {
    const CacheGroup& group = config_.cache_groups[op.weight.cache_group];
    const int rows = own(*op.out).rows = own(*op.queries).rows, rope_size = group.head_size - group.latent_size;
    const auto [matrix, _, key_size, value_size] = op.weight;
    const HeadRows out = head_rows(op.out, group.head_size), in = head_rows(op.queries, key_size + rope_size);
    head_gemm(dtype_,
              {out, in, data_of(matrix), (key_size + value_size) * group.latent_size, rows, group.head_count,
               group.latent_size, key_size, true},
              stream_);
    copy_head_tails({out, in, rows, group.head_count, rope_size}, stream_);
    copy({op.out, op.latent, group.query_width()});
  }

  void latent_values(const LatentValuesOp& op) override {
    const CacheGroup& group = config_.cache_groups[op.weight.cache_group];
    const int rows = own(*op.out).rows = own(*op.in).rows;
    const auto [matrix, _, key_size, value_size] = op.weight;
    head_gemm(
        dtype_,
        {head_rows(op.out, value_size), head_rows(op.in, group.latent_size),
         data_of(matrix) + value_bytes(dtype_) * key_size * group.latent_size,
         (key_size + value_size) * group.latent_size, rows, group.head_count, value_size, group.latent_size, false},
        stream_);
  }

  void gated_delta(const GatedDeltaOp& op) override {
    const StateShape& shape = config_.state;
    own(*op.out).rows = step_.rows.count;
    float* state = states_.data<float>() + shape.layer_floats() * op.layer;
    cuda::gated_delta(dtype_,
                      {data_of(op.out), data_of(op.qkvz), data_of(op.ba), floats_of(op.conv), floats_of(op.a_log),
                       floats_of(op.dt_bias), step_.chunks, step_.rows.items, state, slot_floats(), shape},
                      stream_);
    norm({op.out, op.out, nullptr, op.norm, nullptr, op.epsilon, 1, 0, 1, shape.value_size});
    gate({op.out, op.qkvz, shape.channels(), LB_SILU});
  }

  void select_sampled_rows(Activations& buffer) override {
    DeviceActivations& kept = own(buffer);
    kept.rows = step_.samples.count;
    if (step_.samples.count == step_.rows.count) return;
    // Not in place, where one row could be overwritten before it is read.
    gather_sampled_rows({gathered_.data(), data_of(&buffer), step_.samples, int(kept.row_bytes())}, stream_);
    stream_.copy(data_of(&buffer), gathered_.data(), kept.rows * kept.row_bytes(), cudaMemcpyDeviceToDevice);
  }

  void sample(const SampleOp& op) override {
    if (config_.rank == 0 && host_step_) staging_.send_bitmasks(*host_step_);
    for (int first = 0; first < step_.samples.count; first += kLogitRows) {
      const int rows = std::min(kLogitRows, step_.samples.count - first);
      compute_logits(op, first, rows);
      if (config_.rank > 0) continue;
      cuda::sample({logits_.data<float>(), adjusted_logits_.data<float>(), token_counts_.data<int>(),
                    List<const DeviceSampleRequest>{step_.samples.items + first, rows}, step_.rows.items,
                    last_samples_.data<int>() + first, config_.vocab_size, logit_stride_, op.softcap},
                   stream_);
    }
    if (communicator_)
      communicator_->broadcast(config_.rank, last_samples_.data<int>(), size_t(step_.samples.count), stream_);
  }

  double collect(lb_token_value* results) override { return staging_.collect(results); }

 private:
  template <class T>
  const T* upload(const std::vector<T>& values) {
    DeviceMemory& memory = constants_.emplace_back();
    memory.reserve(sizeof(T) * values.size());
    uploader_.copy(memory.data(), values.data(), memory.size());
    return memory.data<T>();
  }

  std::unique_ptr<Activations> make_rows(int format, int width) {
    return std::make_unique<DeviceActivations>(uploader_, format, workspace_rows(config_), width);
  }

  size_t slot_floats() const { return config_.state.layer_floats() * config_.state.layer_count; }

  // A CUDA graph never needs these, since it samples every row.
  const AttentionTasks& sampled_attention(int group) {
    if (!sampled_attention_.count(group))
      sampled_attention_[group] = staging_.send_sampled_attention(*host_step_, group);
    return sampled_attention_[group];
  }

  // Leaves the logits of `rows` samples, from sample `first` on, in the first rank's `logits_`.
  void compute_logits(const SampleOp& op, int first, int rows) {
    const char* in = data_of(op.in) + first * own(*op.in).row_bytes();
    const DeviceWeight& head = own(*op.head);
    if (!communicator_)
      return linear_.logits(logits_.data<float>(), logit_stride_, in, rows, max_logit_rows_, head, op.logit_scale);
    float* shards = logit_shards_.data<float>();
    const size_t shard_size = size_t(bucket_rows(rows)) * shard_stride_;
    linear_.logits(shards + config_.rank * shard_size, shard_stride_, in, rows, max_logit_rows_, head, op.logit_scale);
    communicator_->all_gather(config_.rank, shards, shard_size, stream_);
    if (config_.rank > 0) return;
    concat_logits({logits_.data<float>(), shards, bucket_rows(rows), logit_stride_, config_.vocab_size,
                   vocab_shard_.count, shard_stride_},
                  stream_);
  }

  const Config& config_;
  const int dtype_, max_logit_rows_, logit_stride_;
  const Span vocab_shard_;
  const int shard_stride_;
  NcclCommunicator* const communicator_;
  Stream stream_;
  Uploader uploader_;
  LinearLayers linear_;
  KvCache cache_;
  DeviceMemory states_;               // the slots of recurrent state
  std::vector<AttentionPlan> plans_;  // one for each cache group
  Staging staging_;
  std::deque<DeviceMemory> constants_;
  std::vector<DeviceRope> ropes_;
  CudaEncoder encoder_;
  DeviceMemory partial_outputs_, partial_lse_, gathered_;
  DeviceMemory logit_shards_, logits_, adjusted_logits_, token_counts_, last_samples_;
  std::map<int, CudaGraph> cuda_graphs_;  // by rows
  const Step* host_step_ = nullptr;       // null while warming up
  DeviceStep step_{};
  std::map<int, AttentionTasks> sampled_attention_;  // the step's, by cache group
};

}  // namespace
}  // namespace lb::cuda

namespace lb {

std::unique_ptr<Backend> make_backend(const Config& config) {
  require(config.dtype == LB_F16 || config.dtype == LB_BF16, "on a GPU, the dtype must be f16 or bf16");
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
  // In falling order, so that this thread ends on device 0.
  for (int device = ranks - 1; device >= 0; --device) {
    size_t free = 0, total = 0;
    cuda::check(cudaSetDevice(device), "choosing a GPU");
    cuda::check(cudaMemGetInfo(&free, &total), "asking about the GPU's memory");
    least = std::min(least, free);
  }
  return double(least);
}

}  // namespace lb

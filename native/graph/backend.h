// The ops that a graph is made of. A back end keeps weights, activations and the cache in whatever layout suits it,
// so they are opaque here.
#pragma once

#include <functional>
#include <memory>

#include "graph/communicator.h"
#include "graph/encoder_kernels.h"
#include "graph/quantization.h"
#include "graph/step.h"

namespace lb {

class Weight {
 public:
  virtual ~Weight() = default;
  // The slab lies inside the weight.
  virtual void write(const lb_slab& slab, const void* data) = 0;
  // For a quantized matrix, in place of `write`.
  virtual void write_codes(const QuantizedRows&) { throw std::logic_error("the weight is not quantized"); }
};

// A row for each token of the step. An op gives its output as many rows as its input has.
class Activations {
 public:
  virtual ~Activations() = default;
  // Tests compare back ends through these two.
  virtual void assign(const std::vector<float>& values) = 0;
  virtual std::vector<float> values() const = 0;
  // For a buffer that holds a piece: ops then read and write only these rows.
  virtual void select_rows(Span rows) = 0;
};

// One rank's shard of a matrix. The fields are those of lb_weight.
struct MatrixSpec {
  int rows, columns;
  int format;
  bool gated = false;
  int group_size = 0;
  int experts = 0;
  bool plain = false;  // LB_PLAIN_MATRIX
  bool has_zeros = false;
  bool fp8_inputs = false;

  int outputs() const { return gated ? rows / 2 : rows; }
  // Whether `write` can fill it, and its rows be looked up.
  bool takes_floats() const { return code_bits(format) == 0 || (format == LB_INT8 && group_size == 0); }
};

// These are the ops of llmbench.h, which says what each computes, with their indices checked and resolved. An optional
// operand is null where it is absent.

struct EmbedOp {
  Activations* out;
  const Weight* table;
  const Weight* position_table = nullptr;
  float scale = 1;
  const Activations* encoded = nullptr;  // plane 0 of the encoder cache
  float token_scale = 1;
  int stand_in_token = LB_NONE;
};

struct AddEncodedOp {
  Activations* residual;
  const Activations* plane;
};

struct NormOp {
  Activations *out, *in;
  const Activations* delta;
  const Weight *weight, *bias;
  float epsilon;
  float delta_scale = 1;
  float weight_offset = 0, scale = 1;
  int group_size = 0;
};

struct LinearOp {
  Activations* out;
  const Activations* in;
  const Weight* weight;
  const Weight* bias = nullptr;
  int activation = LB_IDENTITY;
};

// Indices into Config::cache_groups, and among that group's layers.
struct CacheLayer {
  int group, layer;
};

struct RopeAndCacheOp {
  Activations* qkv;
  CacheLayer cache;
  int rope = LB_NONE;  // in Config::ropes
  const Weight *query_norm = nullptr, *key_norm = nullptr;
  float epsilon = 0, weight_offset = 0;
  int projections = LB_QKV;
  bool value_norm = false;
  const Activations* mean_squares = nullptr;
  float query_growth = 0;
  int query_period = 0;
  bool on_sampled_rows = false;  // its rows are then Step::sampled_rows
};

struct AttentionOp {
  Activations* out;
  const Activations* qkv;
  CacheLayer cache;
  double scale;
  float softcap = 0;
  const Weight* sinks = nullptr;
  bool on_sampled_rows = false;
};

struct MeanSquaresOp {
  Activations* out;
  const Activations* qkv;
  int cache_group;
};

// What MLA's weight holds for each head: `key_size` rows, then `value_size`.
struct LatentWeight {
  const Weight* matrix;
  int cache_group, key_size, value_size;
};

struct LatentQueriesOp {
  Activations* out;
  const Activations *queries, *latent;
  LatentWeight weight;
};

struct LatentValuesOp {
  Activations* out;
  const Activations* in;
  LatentWeight weight;
};

struct GatedDeltaOp {
  Activations *out, *qkvz;
  const Activations* ba;
  int layer;
  const Weight *conv, *a_log, *dt_bias, *norm;
  float epsilon;
};

struct MoeOp {
  Activations* out;
  const Activations* in;
  const Weight *router, *gate_up, *down;
  int activation, top_k;
  bool renormalize;
  const Activations* router_in = in;
  const Weight *router_bias = nullptr, *choice_bias = nullptr, *expert_scales = nullptr;
  const Weight *gate_up_bias = nullptr, *down_bias = nullptr;
  int scoring = LB_SCORE_SOFTMAX;
  int group_count = 1, top_groups = 1, group_ranked_by = 1;
  float scale = 1, swiglu_limit = 0, swiglu_alpha = 0;
};

struct AddOp {
  Activations* residual;
  const Activations* delta;
  const Weight *gain = nullptr, *scale = nullptr;
};

struct GateOp {
  Activations* buffer;
  const Activations* gate;
  int first_column, activation;
};

struct CopyOp {
  Activations* out;
  const Activations* in;
  int first_column = 0;
  const Weight *min = nullptr, *max = nullptr;
};

struct SampleOp {
  const Activations* in;
  const Weight* head;
  float logit_scale = 1, softcap = 0;
};

class Backend {
 public:
  virtual ~Backend() = default;

  virtual std::unique_ptr<Weight> make_matrix(const MatrixSpec& spec) = 0;
  virtual std::unique_ptr<Weight> make_vector(int size) = 0;
  virtual std::unique_ptr<Activations> make_activations(int width) = 0;
  // The residual stream, which a back end may keep more precisely.
  virtual std::unique_ptr<Activations> make_residual(int width) { return make_activations(width); }
  // Shares out the host's work of loading, if the back end has threads. `task` must not throw.
  virtual void run_on_host(int count, const std::function<void(int)>& task) {
    for (int index = 0; index < count; ++index) task(index);
  }
  // Called at load for each MoE op, so that its workspace exists before the cache takes the memory that is left.
  virtual void reserve_workspace(const MoeOp&) {}
  // Called at load for each buffer whose sampled rows are selected, for the same reason.
  virtual void reserve_workspace(const Activations&) {}
  // Allocates the KV cache, and Config::state_slots slots of recurrent state.
  virtual void allocate_cache(int block_count) = 0;
  // Once the weights and the cache are there, a GPU captures the decoder's forward pass as CUDA graphs.
  // It only warms up `sample`, which may have to wait for bitmasks.
  virtual void capture_cuda_graphs(const std::function<void()>& /* forward */,
                                   const std::function<void()>& /* sample */) {}
  // Called before that. A GPU runs a step of encoder work, so that an op that it cannot run is refused at load.
  virtual void warm_up(const Step&, const std::function<void()>& /* encode */) {}

  virtual EncoderKernels& encoder() = 0;

  // The ops between these two work on this step. `begin_step` also makes its block copies. It returns false if it has
  // replayed a CUDA graph in place of the ops before `sample`.
  virtual bool begin_step(const Step& step) = 0;
  virtual void end_step() = 0;

  virtual void embed(const EmbedOp& op) = 0;
  virtual void add_encoded(const AddEncodedOp& op) = 0;
  virtual void norm(const NormOp& op) = 0;
  virtual void linear(const LinearOp& op) = 0;
  virtual void rope_and_cache(const RopeAndCacheOp& op) = 0;
  virtual void attention(const AttentionOp& op) = 0;
  virtual void mean_squares(const MeanSquaresOp& op) = 0;
  virtual void latent_queries(const LatentQueriesOp& op) = 0;
  virtual void latent_values(const LatentValuesOp& op) = 0;
  virtual void gated_delta(const GatedDeltaOp& op) = 0;
  virtual void moe(const MoeOp& op) = 0;
  virtual void add(const AddOp& op) = 0;
  virtual void gate(const GateOp& op) = 0;
  virtual void copy(const CopyOp& op) = 0;
  // Every rank calls it, and gets the same bits.
  virtual void all_reduce(Activations& buffer) = 0;
  virtual void select_sampled_rows(Activations& buffer) = 0;
  virtual void sample(const SampleOp& op) = 0;

  // Waits for the oldest uncollected step, and writes its `result_count` results. Returns the milliseconds it ran for.
  // Only the first rank has results.
  virtual double collect(lb_token_value* results) = 0;
  // Ends the work of uncollected steps, before the weights and activations that it uses are freed.
  virtual void finish() noexcept {}
};

// Each library has one definition of what follows. `config` must outlive the back end.
std::unique_ptr<Backend> make_backend(const Config& config);
std::unique_ptr<Communicator> make_communicator(int ranks);
const char* kernel_name();
double free_device_memory(int ranks);
void check_device(int dtype, int head_size);

}  // namespace lb

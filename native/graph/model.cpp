#include "graph/model.h"

#include <string>

#include "graph/require.h"

namespace lb {

// Turns one graph's ops into calls on the back end. It checks every index and shape once, here, so that no kernel has
// to. A new op needs its struct in llmbench.h and backend.h, a `bind` below, and a kernel in each back end.
class Model::Binder {
 public:
  Binder(Model& model, const lb_model& given, const Config& config)
      : model_(model), given_(given), config_(config), rows_(size_t(given.buffer_count), kUnwritten) {}

  std::function<void()> bind(const lb_op& op) {
    const lb_op_params& params = op.params;
    switch (op.kind) {
      case LB_OP_EMBED:
        return call(&Backend::embed, bind(params.embed));
      case LB_OP_NORM:
        return call(&Backend::norm, bind(params.norm));
      case LB_OP_LINEAR:
        return call(&Backend::linear, bind(params.linear));
      case LB_OP_ROPE_AND_CACHE:
        return call(&Backend::rope_and_cache, bind(params.rope_and_cache));
      case LB_OP_ATTENTION:
        return call(&Backend::attention, bind(params.attention));
      case LB_OP_MOE:
        return call(&Backend::moe, bind(params.moe));
      case LB_OP_ALL_REDUCE:
        return call(&Backend::all_reduce, bind_all_reduce(params.all_reduce));
      case LB_OP_SELECT_SAMPLED_ROWS:
        return call(&Backend::select_sampled_rows, bind_selection(params.select_sampled_rows));
      case LB_OP_SAMPLE:
        return call(&Backend::sample, bind(params.sample));
    }
    throw std::invalid_argument("unknown op");
  }

  GraphInputs inputs{};

 private:
  // Which of a step's rows a buffer holds, after the ops bound so far.
  enum Rows { kUnwritten, kAllRows, kSampledRows };

  template <class Method, class Op>
  std::function<void()> call(Method method, Op op) const {
    return [&backend = model_.backend_, method, op] { (backend.*method)(op); };
  }

  EmbedOp bind(const lb_embed_op& op) {
    const MatrixSpec table = vocab_matrix(op.table);
    require(table.format != LB_INT4, "an embedding cannot have 4 bits");
    inputs.embedding_width = table.columns;
    const Weight* position_table = nullptr;
    if (op.position_table != LB_NONE) {
      const WeightStore::Entry& entry = model_.weights_.at(op.position_table);
      require(entry.kind == LB_MATRIX && entry.shard.format != LB_INT4 && entry.shard.experts == 0 &&
                  entry.shard.columns == table.columns && (!entry.weight || entry.shard.rows == entry.rows),
              "a position table is not a whole matrix as wide as the embedding");
      inputs.positions = entry.rows;
      position_table = entry.weight.get();
    }
    return {output(op.out, table.columns, kAllRows, true), weight(op.table), position_table, op.scale};
  }

  NormOp bind(const lb_norm_op& op) {
    Activations* in = buffer(op.in);
    const int width = given_.buffers[op.in].width;
    require(op.out != op.in && op.out != op.delta, "an op's output is also its input");
    const Activations* delta = op.delta == LB_NONE ? nullptr : input(op.delta, width);
    require(!delta || (given_.buffers[op.in].is_residual && rows_[op.delta] == rows_[op.in]),
            "a delta is not added to a residual with the same rows");
    const Weight* gain = vector(op.weight, width);
    require(gain, "a norm has no weight");
    return {output(op.out, width, rows_[op.in]), in, delta, gain, vector(op.bias, width), op.epsilon, op.delta_scale};
  }

  LinearOp bind(const lb_linear_op& op) {
    const MatrixSpec spec = matrix(op.weight);
    require(op.out != op.in, "an op's output is also its input");
    check_activation(op.activation, spec);
    const Activations* in = input(op.in, spec.columns);
    return {output(op.out, spec.outputs(), rows_[op.in]), in, weight(op.weight), vector(op.bias, spec.rows),
            op.activation};
  }

  RopeAndCacheOp bind(const lb_rope_and_cache_op& op) {
    const CacheGroup& group = cache_group(op.cache_group, op.layer);
    require(op.rope == LB_NONE || (within(op.rope, int(config_.ropes.size())) &&
                                   2 * config_.ropes[size_t(op.rope)].pair_count() <= group.head_size),
            "a rope does not exist, or is wider than a head");
    return {qkv(op.qkv, group),
            {op.cache_group, op.layer},
            op.rope,
            vector(op.query_norm, group.head_size),
            vector(op.key_norm, group.head_size),
            op.epsilon};
  }

  AttentionOp bind(const lb_attention_op& op) {
    const CacheGroup& group = cache_group(op.cache_group, op.layer);
    require(op.scale > 0, "attention's scale is not positive");
    const Activations* queries = qkv(op.qkv, group);
    return {output(op.out, group.query_width(), kAllRows), queries, {op.cache_group, op.layer}, op.scale};
  }

  MoeOp bind(const lb_moe_op& op) {
    const MatrixSpec router = matrix(op.router);
    const MatrixSpec gate_up = matrix(op.gate_up, router.rows), down = matrix(op.down, router.rows);
    require(!router.gated && router.format <= LB_BF16, "a router is not a plain matrix of floats");
    require(gate_up.gated && !down.gated && gate_up.columns == router.columns && down.columns == gate_up.outputs() &&
                down.rows == router.columns,
            "the experts are not gated MLPs as wide as their router");
    require(op.top_k > 0 && op.top_k <= std::min(router.rows, kMaxChosenExperts),
            "a token's experts are not between 1 and 32, or are more than there are");
    require(op.out != op.in, "an op's output is also its input");
    check_activation(op.activation, gate_up);
    const Activations* in = input(op.in, router.columns);
    const MoeOp bound{output(op.out, down.rows, rows_[op.in]),
                      in,
                      weight(op.router),
                      weight(op.gate_up),
                      weight(op.down),
                      op.activation,
                      op.top_k,
                      op.renormalize != 0};
    model_.backend_.reserve_workspace(bound);
    return bound;
  }

  std::reference_wrapper<Activations> bind_all_reduce(const lb_in_place_op& op) const {
    require(config_.communicator, "an all-reduce needs several ranks");
    return *buffer(op.buffer);
  }

  std::reference_wrapper<Activations> bind_selection(const lb_in_place_op& op) {
    Activations* selected = buffer(op.buffer);
    require(rows_[op.buffer] == kAllRows, "a buffer's rows are selected twice");
    rows_[op.buffer] = kSampledRows;
    model_.backend_.reserve_workspace(*selected);
    return *selected;
  }

  SampleOp bind(const lb_sample_op& op) const {
    const Activations* in = input(op.in, vocab_matrix(op.head).columns);
    require(rows_[op.in] == kSampledRows, "the sampled rows have not been selected");
    return {in, weight(op.head), op.logit_scale};
  }

  static void check_activation(int activation, const MatrixSpec& spec) {
    require(within(activation, LB_GELU_TANH + 1) && !(spec.gated && activation == LB_IDENTITY),
            "an activation is unknown, or a gated matrix has none");
  }

  Activations* buffer(int index) const {
    require(within(index, given_.buffer_count) && rows_[index] != kUnwritten, "a buffer is read before it is written");
    return model_.buffers_[size_t(index)].get();
  }

  void check_shape(int index, int width, bool is_residual) const {
    const lb_buffer& given = given_.buffers[index];
    require(given.width == width && bool(given.is_residual) == is_residual, "a buffer has the wrong width or kind");
  }

  Activations* input(int index, int width) const {
    Activations* found = buffer(index);
    check_shape(index, width, false);
    return found;
  }

  Activations* output(int index, int width, Rows rows, bool is_residual = false) {
    require(within(index, given_.buffer_count), "the model has no such buffer");
    check_shape(index, width, is_residual);
    rows_[index] = rows;
    return buffer(index);
  }

  Activations* qkv(int index, const CacheGroup& group) const {
    Activations* found = input(index, group.qkv_width());
    require(rows_[index] == kAllRows, "attention needs all of a step's rows");
    return found;
  }

  const CacheGroup& cache_group(int index, int layer) const {
    require(within(index, int(config_.cache_groups.size())) &&
                within(layer, config_.cache_groups[size_t(index)].layer_count),
            "the cache has no such group or layer");
    return config_.cache_groups[size_t(index)];
  }

  const Weight* weight(int index) const { return model_.weights_.at(index).weight.get(); }

  MatrixSpec matrix(int index, int experts = 0) const {
    const WeightStore::Entry& entry = model_.weights_.at(index);
    require(entry.weight && entry.kind != LB_VECTOR && entry.shard.experts == experts,
            "a weight is not the kind of matrix that its op needs");
    return entry.shard;
  }

  MatrixSpec vocab_matrix(int index) const {
    const MatrixSpec spec = matrix(index);
    const Span tokens = config_.vocab_shard(config_.rank);
    require(!spec.gated && spec.rows == tokens.count && model_.weights_.at(index).row_spans[0].first == tokens.first,
            "an embedding or an LM head does not hold its rank's tokens");
    return spec;
  }

  // Null if the op has none, or another rank applies it.
  const Weight* vector(int index, int size) const {
    if (index == LB_NONE) return nullptr;
    const WeightStore::Entry& entry = model_.weights_.at(index);
    require(entry.kind == LB_VECTOR && (!entry.weight || entry.shard.rows == size),
            "a weight is not a vector of the size that its op needs");
    return entry.weight.get();
  }

  Model& model_;
  const lb_model& given_;
  const Config& config_;
  std::vector<Rows> rows_;
};

Model::Model(const lb_model& model, const Config& config, Backend& backend)
    : backend_(backend), weights_(model, backend) {
  require(model.buffer_count > 0 && model.graph_count > 0, "the model has no buffer or no graph");
  for (int index = 0; index < model.buffer_count; ++index) {
    const auto [width, is_residual] = model.buffers[index];
    require(width > 0 && width <= kMaxWidth, "a buffer's width is not between 1 and 16,777,216");
    buffers_.push_back(is_residual ? backend.make_residual(width) : backend.make_activations(width));
  }
  for (int index = 0; index < model.graph_count; ++index) {
    const auto [ops, count] = model.graphs[index];
    require(count > 1, "a graph has too few ops");
    Binder binder(*this, model, config);
    std::vector<BoundOp>& bound = graphs_.emplace_back();
    for (int at = 0; at < count; ++at) try {
        const int kind = ops[at].kind;
        require((kind == LB_OP_EMBED) == (at == 0) && (kind == LB_OP_SAMPLE) == (at == count - 1),
                "a graph must embed first and sample last");
        bound.push_back({kind, binder.bind(ops[at])});
      } catch (const std::invalid_argument& error) {
        throw std::invalid_argument("op " + std::to_string(at) + ": " + error.what());
      }
    graph_inputs_.push_back(binder.inputs);
  }
}

void Model::capture_graphs() {
  if (!weights_.complete()) return;
  for (int graph = 0; graph < int(graphs_.size()); ++graph) {
    backend_.capture_graph(
        graph, [this, graph] { run_layers(graph, nullptr); }, graphs_[size_t(graph)].back().run);
  }
}

void Model::begin(const Step& step) {
  require(weights_.complete(), "a step was submitted before all weights were written");
  graph_ = step.graph;
  replayed_ = !backend_.begin_step(step);
}

void Model::forward(int32_t* heartbeat) {
  if (!replayed_) run_layers(graph_, heartbeat);
}

void Model::sample() {
  graphs_[size_t(graph_)].back().run();
  backend_.end_step();
}

void Model::run_layers(int graph, int32_t* heartbeat) {
  for (const BoundOp& op : graphs_[size_t(graph)]) {
    if (op.kind != LB_OP_SAMPLE) op.run();
    if (heartbeat && op.kind == LB_OP_ATTENTION) __atomic_fetch_add(heartbeat, 1, __ATOMIC_RELAXED);
  }
}

}  // namespace lb

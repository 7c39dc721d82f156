#include "graph/model.h"

#include "graph/binder.h"
#include "graph/require.h"

namespace lb {

class Model::DecoderBinder final : Binder {
 public:
  using Binder::Binder;

  std::function<void()> bind(const lb_op& op) {
    const lb_op_params& params = op.params;
    switch (op.kind) {
      case LB_OP_EMBED:
        return call(model_.backend_, &Backend::embed, bind(params.embed));
      case LB_OP_ADD_ENCODED:
        return call(model_.backend_, &Backend::add_encoded, bind(params.add_encoded));
      case LB_OP_ROPE_AND_CACHE:
        return call(model_.backend_, &Backend::rope_and_cache, bind(params.rope_and_cache));
      case LB_OP_ATTENTION:
        return call(model_.backend_, &Backend::attention, bind(params.attention));
      case LB_OP_MOE:
        return call(model_.backend_, &Backend::moe, bind(params.moe));
      case LB_OP_SELECT_SAMPLED_ROWS:
        return call(model_.backend_, &Backend::select_sampled_rows, bind_selection(params.select_sampled_rows));
      case LB_OP_SAMPLE:
        return call(model_.backend_, &Backend::sample, bind(params.sample));
    }
    return bind_shared(op);
  }

  GraphInputs inputs{};

 private:
  void check_use(int index, bool) override {
    require(!given_.buffers[index].holds_piece, "a decoder uses a buffer that holds a piece");
  }

  EmbedOp bind(const lb_embed_op& op) {
    const MatrixSpec table = vocab_matrix(op.table);
    require(table.format != LB_INT4, "an embedding cannot have 4 bits");
    inputs.embedding_width = table.columns;
    const Weight* positions = nullptr;
    if (op.position_table != LB_NONE) {
      inputs.positions = position_table(op.position_table, table.columns).rows;
      positions = weight(op.position_table);
    }
    const Activations* encoded = model_.encoder_cache_.empty() ? nullptr : plane(0, table.columns);
    return {output(op.out, table.columns, kAllRows, true), weight(op.table), positions, op.scale, encoded};
  }

  AddEncodedOp bind(const lb_add_encoded_op& op) {
    const int width = width_of(op.residual);
    Activations* residual = input(op.residual, width, true);
    require(rows_[op.residual] == kAllRows, "encoded rows are added after the sampled rows are selected");
    return {residual, plane(op.plane, width)};
  }

  RopeAndCacheOp bind(const lb_rope_and_cache_op& op) {
    const CacheGroup& group = cache_group(op.cache_group, op.layer);
    check_rope(op.rope, group.head_size);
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

  std::reference_wrapper<Activations> bind_selection(const lb_in_place_op& op) {
    Activations* selected = buffer(op.buffer);
    require(rows_[op.buffer] == kAllRows, "a buffer's rows are selected twice");
    rows_[op.buffer] = kSampledRows;
    model_.backend_.reserve_workspace(*selected);
    return *selected;
  }

  SampleOp bind(const lb_sample_op& op) {
    const Activations* in = input(op.in, vocab_matrix(op.head).columns);
    require(rows_[op.in] == kSampledRows, "the sampled rows have not been selected");
    return {in, weight(op.head), op.logit_scale};
  }

  Activations* qkv(int index, const CacheGroup& group) {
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

  MatrixSpec vocab_matrix(int index) const {
    const MatrixSpec spec = matrix(index);
    const Span tokens = config_.vocab_shard(config_.rank);
    require(!spec.gated && spec.rows == tokens.count && model_.weights_.at(index).row_spans[0].first == tokens.first,
            "an embedding or an LM head does not hold its rank's tokens");
    return spec;
  }

  const Activations* plane(int index, int width) const {
    const auto& planes = model_.encoder_cache_;
    require(within(index, int(planes.size())) && planes[size_t(index)].width == width,
            "the encoder does not store that plane, or not as wide as the embedding");
    return planes[size_t(index)].slots.get();
  }
};

Model::Model(const lb_model& model, const Config& config, Backend& backend)
    : config_(config), backend_(backend), weights_(model, backend) {
  require(model.buffer_count > 0 && model.graph_count > 0, "the model has no buffer or no graph");
  for (int index = 0; index < model.buffer_count; ++index) {
    const auto [width, is_residual, holds_piece] = model.buffers[index];
    require(width > 0 && width <= kMaxWidth, "a buffer's width is not between 1 and 16,777,216");
    if (holds_piece) {
      buffers_.push_back(backend.encoder().make_rows(config.max_piece_rows, width, is_residual));
      piece_buffers_.push_back(buffers_.back().get());
    } else {
      buffers_.push_back(is_residual ? backend.make_residual(width) : backend.make_activations(width));
    }
  }
  if (model.encoder.op_count > 0) bind_encoder(model);
  for (int index = 0; index < model.graph_count; ++index) {
    const lb_graph& graph = model.graphs[index];
    DecoderBinder binder(*this, model, config);
    std::vector<BoundOp>& bound = graphs_.emplace_back();
    bind_each(graph, "op", [&](const lb_op& op, int at) {
      require((op.kind == LB_OP_EMBED) == (at == 0) && (op.kind == LB_OP_SAMPLE) == (at == graph.op_count - 1),
              "a graph must embed first and sample last");
      bound.push_back({op.kind, binder.bind(op)});
    });
    graph_inputs_.push_back(binder.inputs);
  }
}

void Model::capture_graphs() {
  if (!weights_.complete()) return;
  if (!encoder_stages_.empty()) {
    Step step;
    step.encoder_runs = make_warm_up_runs(encoder_inputs_, config_);
    backend_.warm_up(step, [&] { encode(step.encoder_runs, nullptr); });
  }
  for (int graph = 0; graph < int(graphs_.size()); ++graph) {
    backend_.capture_graph(
        graph, [this, graph] { run_layers(graph, nullptr); }, graphs_[size_t(graph)].back().run);
  }
}

void Model::begin(const Step& step) {
  require(weights_.complete(), "a step was submitted before all weights were written");
  step_ = &step;
  replayed_ = !backend_.begin_step(step);
}

void Model::forward(int32_t* heartbeat) {
  encode(step_->encoder_runs, heartbeat);
  if (!replayed_ && !step_->rows.empty()) run_layers(step_->graph, heartbeat);
}

void Model::sample() {
  graphs_[size_t(step_->graph)].back().run();
  backend_.end_step();
}

void Model::run_layers(int graph, int32_t* heartbeat) {
  for (const BoundOp& op : graphs_[size_t(graph)]) {
    if (op.kind != LB_OP_SAMPLE) op.run();
    if (heartbeat && op.kind == LB_OP_ATTENTION) __atomic_fetch_add(heartbeat, 1, __ATOMIC_RELAXED);
  }
}

}  // namespace lb

// Binds a decoder's graph.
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
      case LB_OP_MEAN_SQUARES:
        return call(model_.backend_, &Backend::mean_squares, bind(params.mean_squares));
      case LB_OP_LATENT_QUERIES:
        return call(model_.backend_, &Backend::latent_queries, bind(params.latent_queries));
      case LB_OP_LATENT_VALUES:
        return call(model_.backend_, &Backend::latent_values, bind(params.latent_values));
      case LB_OP_GATED_DELTA:
        return call(model_.backend_, &Backend::gated_delta, bind(params.gated_delta));
      case LB_OP_MOE:
        return call(model_.backend_, &Backend::moe, bind(params.moe));
      case LB_OP_SELECT_SAMPLED_ROWS:
        return call(model_.backend_, &Backend::select_sampled_rows, bind_selection(params.select_sampled_rows));
      case LB_OP_SAMPLE:
        return call(model_.backend_, &Backend::sample, bind(params.sample));
    }
    return bind_shared(op);
  }

  DecoderInputs inputs{};

 private:
  void check_use(int index, bool) override {
    require(!given_.buffers[index].holds_piece, "a decoder uses a buffer that holds a piece");
  }

  EmbedOp bind(const lb_embed_op& op) {
    if (inputs.embedding_width > 0) return bind_later_embedding(op);
    const MatrixSpec table = vocab_matrix(op.table, matrix(op.table));
    require(op.stand_in_token == LB_NONE, "the first embedding has a stand-in token");
    require(table.takes_floats(), "an embedding cannot be packed");
    inputs.embedding_width = table.columns;
    const Weight* positions = nullptr;
    if (op.position_table != LB_NONE) {
      inputs.positions = position_table(op.position_table, table.columns).rows;
      positions = weight(op.position_table);
    }
    const Activations* encoded = model_.encoder_cache_.empty() ? nullptr : plane(0, table.columns);
    return {
        output(op.out, table.columns, kAllRows, true), weight(op.table), positions, op.scale, encoded, op.token_scale};
  }

  EmbedOp bind_later_embedding(const lb_embed_op& op) {
    const MatrixSpec table = vocab_matrix(op.table, plain_matrix(op.table));
    require(within(op.stand_in_token, config_.vocab_size) && op.position_table == LB_NONE,
            "a later embedding has no stand-in token, or has positions");
    return {output(op.out, table.columns, kAllRows, true),
            weight(op.table),
            nullptr,
            op.scale,
            nullptr,
            op.token_scale,
            op.stand_in_token};
  }

  AddEncodedOp bind(const lb_add_encoded_op& op) {
    const int width = width_of(op.residual);
    Activations* residual = input(op.residual, width, true);
    require(rows_[op.residual] == kAllRows, "encoded rows are added after the sampled rows are selected");
    return {residual, plane(op.plane, width)};
  }

  RopeAndCacheOp bind(const lb_rope_and_cache_op& op) {
    const CacheGroup& group = cache_group(op.cache_group, op.layer);
    check_rope(op.rope, group.head_size - group.latent_size);
    require(within(op.projections, LB_Q + 1) && op.query_period >= 0,
            "an op's projections are unknown, or its query period is negative");
    require(!group.latent_size ||
                (op.projections == LB_QK && op.query_norm == LB_NONE && !op.value_norm && op.mean_squares == LB_NONE),
            "MLA takes queries and keys, and normalizes only the latent");
    Activations* projected = qkv(op.qkv, group, op.projections);
    const Activations* squares = op.mean_squares == LB_NONE ? nullptr : input(op.mean_squares, 2, true);
    require(!squares || rows_[op.mean_squares] == rows_[op.qkv], "mean squares have other rows than their heads");
    return {projected,
            {op.cache_group, op.layer},
            op.rope,
            vector(op.query_norm, squares ? group.query_width() : group.head_size),
            vector(op.key_norm, squares ? group.kv_width() : group.value_size()),
            op.epsilon,
            op.weight_offset,
            op.projections,
            op.value_norm != 0,
            squares,
            op.query_growth,
            op.query_period,
            rows_[op.qkv] == kSampledRows};
  }

  AttentionOp bind(const lb_attention_op& op) {
    const CacheGroup& group = cache_group(op.cache_group, op.layer);
    require(op.scale > 0 && op.softcap >= 0, "attention's scale is not positive, or its softcap is negative");
    require(op.out != op.qkv, "an op's output is also its input");
    const Activations* queries = qkv(op.qkv, group, LB_Q);
    return {output(op.out, group.head_count * group.value_size(), rows_[op.qkv]),
            queries,
            {op.cache_group, op.layer},
            op.scale,
            op.softcap,
            vector(op.sinks, group.head_count),
            rows_[op.qkv] == kSampledRows};
  }

  MeanSquaresOp bind(const lb_mean_squares_op& op) {
    const Activations* projected = qkv(op.qkv, cache_group(op.cache_group), LB_QK);
    return {output(op.out, 2, kAllRows, true), projected, op.cache_group};
  }

  LatentQueriesOp bind(const lb_latent_queries_op& op) {
    const CacheGroup& group = cache_group(op.cache_group);
    const int query_size = width_of(op.queries) / group.head_count;
    const int key_size = query_size - (group.head_size - group.latent_size);
    const LatentWeight expansion =
        latent_weight(op.weight, op.cache_group, key_size, rows_per_head(op.weight, group) - key_size);
    const Activations *queries = input(op.queries, group.head_count * query_size),
                      *latent = input(op.latent, group.head_size);
    require(op.out != op.queries && rows_[op.queries] == rows_[op.latent],
            "MLA's queries are its output, or have other rows than its latent");
    return {output(op.out, group.qkv_width(LB_QK), rows_[op.queries]), queries, latent, expansion};
  }

  LatentValuesOp bind(const lb_latent_values_op& op) {
    const CacheGroup& group = cache_group(op.cache_group);
    const int value_size = width_of(op.out) / group.head_count;
    const LatentWeight expansion =
        latent_weight(op.weight, op.cache_group, rows_per_head(op.weight, group) - value_size, value_size);
    require(op.out != op.in, "an op's output is also its input");
    const Activations* in = input(op.in, group.head_count * group.latent_size);
    return {output(op.out, group.head_count * value_size, rows_[op.in]), in, expansion};
  }

  int rows_per_head(int index, const CacheGroup& group) const { return plain_matrix(index).rows / group.head_count; }

  LatentWeight latent_weight(int index, int group_index, int key_size, int value_size) const {
    const CacheGroup& group = cache_group(group_index);
    const MatrixSpec spec = plain_matrix(index);
    require(spec.columns == group.latent_size && spec.rows == group.head_count * (key_size + value_size) &&
                key_size > 0 && value_size > 0 && key_size % 8 == 0 && value_size % 8 == 0,
            "a weight does not expand the latent to keys and values that are multiples of 8");
    return {weight(index), group_index, key_size, value_size};
  }

  GatedDeltaOp bind(const lb_gated_delta_op& op) {
    const StateShape& shape = config_.state;
    require(within(op.layer, shape.layer_count), "the recurrent state has no such layer");
    const int heads = shape.value_head_count;
    Activations* qkvz = input(op.qkvz, shape.channels() + shape.value_width());
    const Activations* ba = input(op.ba, 2 * heads);
    require(rows_[op.qkvz] == kAllRows && rows_[op.ba] == kAllRows, "a gated delta layer needs all of a step's rows");
    return {output(op.out, shape.value_width(), kAllRows),
            qkvz,
            ba,
            op.layer,
            required_vector(op.conv, shape.channels() * shape.conv_size),
            required_vector(op.a_log, heads),
            required_vector(op.dt_bias, heads),
            required_vector(op.norm, shape.value_size),
            op.epsilon};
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
    const Activations* router_in = input(op.router_in, router.columns);
    require(op.out != op.router_in && rows_[op.router_in] == rows_[op.in],
            "a router's input is the output, or has other rows than the experts' input");
    check_routing(op, router.rows);
    const MoeOp bound{output(op.out, down.rows, rows_[op.in]),
                      in,
                      weight(op.router),
                      weight(op.gate_up),
                      weight(op.down),
                      op.activation,
                      op.top_k,
                      op.renormalize != 0,
                      router_in,
                      vector(op.router_bias, router.rows),
                      vector(op.choice_bias, router.rows),
                      vector(op.expert_scales, router.rows),
                      vector(op.gate_up_bias, gate_up.rows, router.rows),
                      vector(op.down_bias, down.rows, router.rows),
                      op.scoring,
                      op.group_count,
                      op.top_groups,
                      op.group_ranked_by,
                      op.scale,
                      op.swiglu_limit,
                      op.swiglu_alpha};
    model_.backend_.reserve_workspace(bound);
    return bound;
  }

  static void check_routing(const lb_moe_op& op, int experts) {
    require(within(op.scoring, LB_SCORE_SIGMOID + 1) && op.swiglu_limit >= 0,
            "a router's scoring is unknown, or a SwiGLU's limit is negative");
    require(op.group_count > 0 && experts % op.group_count == 0 && within(op.top_groups - 1, op.group_count),
            "a router's groups do not divide its experts, or it keeps none of them or more than there are");
    const int group_size = experts / op.group_count;
    require(op.top_k <= op.top_groups * group_size && within(op.group_ranked_by - 1, std::min(group_size, 2)),
            "a router's groups have too few experts");
  }

  std::reference_wrapper<Activations> bind_selection(const lb_in_place_op& op) {
    Activations* selected = buffer(op.buffer);
    require(rows_[op.buffer] == kAllRows, "a buffer's rows are selected twice");
    rows_[op.buffer] = kSampledRows;
    model_.backend_.reserve_workspace(*selected);
    return *selected;
  }

  SampleOp bind(const lb_sample_op& op) {
    const Activations* in = input(op.in, vocab_matrix(op.head, matrix(op.head)).columns);
    require(rows_[op.in] == kSampledRows, "the sampled rows have not been selected");
    require(op.softcap >= 0, "a softcap is negative");
    return {in, weight(op.head), op.logit_scale, op.softcap};
  }

  Activations* qkv(int index, const CacheGroup& group, int projections) {
    Activations* found = input(index, std::max(width_of(index), group.qkv_width(projections)));
    require(projections == LB_Q || rows_[index] == kAllRows, "the cache needs all of a step's rows");
    return found;
  }

  const CacheGroup& cache_group(int index, int layer = 0) const {
    require(within(index, int(config_.cache_groups.size())) &&
                within(layer, config_.cache_groups[size_t(index)].layer_count),
            "the cache has no such group or layer");
    return config_.cache_groups[size_t(index)];
  }

  MatrixSpec vocab_matrix(int index, const MatrixSpec& spec) const {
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

void Model::bind_decoder(const lb_model& model) {
  const lb_graph& graph = model.decoder;
  DecoderBinder binder(*this, model, config_);
  bind_each(graph, "op", [&](const lb_op& op, int at) {
    require((op.kind == LB_OP_EMBED || at > 0) && (op.kind == LB_OP_SAMPLE) == (at == graph.op_count - 1),
            "a graph must embed first and sample last");
    decoder_ops_.push_back({op.kind, binder.bind(op)});
  });
  decoder_inputs_ = binder.inputs;
}

}  // namespace lb

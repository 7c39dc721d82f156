#include "graph/decoder.h"

#include "graph/require.h"

namespace lb {

Decoder::Decoder(const Config& config, Backend& backend)
    : config_(config),
      backend_(backend),
      weights_(config, backend),
      layers_(size_t(config.layer_count)),
      residual_(backend.make_residual(config.hidden_size)),
      normed_(backend.make_activations(config.hidden_size)),
      delta_(backend.make_activations(config.hidden_size)),
      qkv_(backend.make_activations(config.qkv_width())),
      attended_(backend.make_activations(config.query_width())) {
  const int hidden = config.hidden_size;
  const Part tokens{config.vocab_size, hidden, {config.tokens_of(config.rank)}, {0, hidden}};
  const MatrixKind table{Epilogue::kNone, config.table_bits};
  embedding_ = weights_.add_matrix(LB_EMBEDDING, 0, tokens, table);
  if (!config.uses_rope()) {
    Part positions = Part::whole(config.learned_positions, hidden);
    if (config.rank > 0) positions.own_rows.clear();
    position_embedding_ = weights_.add_matrix(LB_POSITION_EMBEDDING, 0, positions);
  }
  for (int index = 0; index < config.layer_count; ++index) {
    add_attention(layers_[index], index);
    add_feed_forward(layers_[index], index);
  }
  final_norm_ = add_norm(LB_FINAL_NORM, LB_FINAL_NORM_BIAS, 0);
  head_ = config.tied_head ? embedding_ : weights_.add_matrix(LB_HEAD, 0, tokens, table);
}

Affine Decoder::add_norm(lb_weight name, lb_weight bias_name, int layer) {
  const Part part = Part::whole(config_.hidden_size, 1);
  return {weights_.add_vector(name, layer, part),
          config_.norm == LB_LAYER_NORM ? weights_.add_vector(bias_name, layer, part) : nullptr};
}

Affine Decoder::add_linear(lb_weight name, lb_weight bias_name, int layer, bool biased, const Part& part,
                           MatrixKind kind) {
  Part bias{part.rows, 1, part.own_rows, {0, 1}};
  // CublasGemm over shares of the inputs are summed, so one rank adds their bias for all.
  if (part.own_columns.count < part.columns && config_.rank > 0) bias.own_rows.clear();
  return {weights_.add_matrix(name, layer, part, kind), biased ? weights_.add_vector(bias_name, layer, bias) : nullptr};
}

void Decoder::add_attention(Layer& layer, int index) {
  const int hidden = config_.hidden_size, size = config_.head_size;
  const int all_queries = config_.whole.head_count * size, all_keys = config_.whole.kv_head_count * size;
  const Span queries{config_.first_head * size, config_.query_width()};
  const Span keys{all_queries + config_.first_kv_head * size, config_.kv_width()};
  const Span values{keys.first + all_keys, keys.count};
  const MatrixKind kind{Epilogue::kNone, config_.layer_bits};

  layer.attention_norm = add_norm(LB_ATTENTION_NORM, LB_ATTENTION_NORM_BIAS, index);
  layer.qkv = add_linear(LB_QKV, LB_QKV_BIAS, index, config_.qkv_bias,
                         {all_queries + 2 * all_keys, hidden, {queries, keys, values}, {0, hidden}}, kind);
  if (config_.qk_norm) {
    layer.query_norm = weights_.add_vector(LB_QUERY_NORM, index, Part::whole(size, 1));
    layer.key_norm = weights_.add_vector(LB_KEY_NORM, index, Part::whole(size, 1));
  }
  layer.attention_out = add_linear(LB_ATTENTION_OUT, LB_ATTENTION_OUT_BIAS, index, config_.attention_out_bias,
                                   {hidden, all_queries, {{0, hidden}}, queries}, kind);
}

void Decoder::add_feed_forward(Layer& layer, int index) {
  const bool sparse = config_.sparse[index];
  const int hidden = config_.hidden_size, experts = sparse ? config_.expert_count : 0;
  const int width = sparse ? config_.whole.expert_size : config_.whole.intermediate_size;
  const Span own = sparse ? Span{config_.first_expert_column, config_.expert_size}
                          : Span{config_.first_intermediate, config_.intermediate_size};
  const Part up = config_.gated ? Part{2 * width, hidden, {own, {width + own.first, own.count}}, {0, hidden}}
                                : Part{width, hidden, {own}, {0, hidden}};
  const Epilogue epilogue = config_.gated ? Epilogue::kGatedActivation : Epilogue::kActivation;

  layer.mlp_norm = add_norm(LB_MLP_NORM, LB_MLP_NORM_BIAS, index);
  if (sparse) layer.router = weights_.add_matrix(LB_ROUTER, index, Part::whole(experts, hidden));
  layer.up = add_linear(LB_UP, LB_UP_BIAS, index, config_.mlp_bias, up, {epilogue, config_.layer_bits, experts});
  layer.down = add_linear(LB_DOWN, LB_DOWN_BIAS, index, config_.mlp_bias, {hidden, width, {{0, hidden}}, own},
                          {Epilogue::kNone, config_.layer_bits, experts});
  if (!sparse && !expanded_) expanded_ = backend_.make_activations(own.count);
}

void Decoder::capture_graphs() {
  if (weights_.complete()) backend_.capture_graphs([this] { forward(nullptr); });
}

void Decoder::begin(const Step& step) {
  require(weights_.complete(), "a step was submitted before all weights were written");
  needs_forward_ = backend_.begin_step(step);
}

void Decoder::run(int32_t* heartbeat) {
  if (needs_forward_) forward(heartbeat);
  backend_.end_step();
}

void Decoder::forward(int32_t* heartbeat) {
  backend_.embed(*residual_, *embedding_, position_embedding_);
  all_reduce(*residual_);
  for (int index = 0; index < config_.layer_count; ++index) {
    const Layer& layer = layers_[index];
    backend_.add_and_norm(*normed_, *residual_, index == 0 ? nullptr : delta_.get(), layer.attention_norm);
    backend_.project(*qkv_, *normed_, layer.qkv);
    backend_.rope_and_cache(*qkv_, index, layer.query_norm, layer.key_norm);
    backend_.attend(*attended_, *qkv_, index);
    if (index == config_.layer_count - 1) {
      // The cache is complete, so from here on only the rows that give a token matter.
      backend_.select_sampled_rows(*attended_);
      backend_.select_sampled_rows(*residual_);
    }
    backend_.project(*delta_, *attended_, layer.attention_out);
    all_reduce(*delta_);
    backend_.add_and_norm(*normed_, *residual_, delta_.get(), layer.mlp_norm);
    feed_forward(layer);
    all_reduce(*delta_);
    if (heartbeat) __atomic_fetch_add(heartbeat, 1, __ATOMIC_RELAXED);
  }
  backend_.add_and_norm(*normed_, *residual_, delta_.get(), final_norm_);
  backend_.sample(*normed_, *head_);
}

void Decoder::feed_forward(const Layer& layer) {
  if (layer.router) return backend_.moe(*delta_, *normed_, {*layer.router, *layer.up.weight, *layer.down.weight});
  backend_.project(*expanded_, *normed_, layer.up);
  backend_.project(*delta_, *expanded_, layer.down);
}

void Decoder::all_reduce(Activations& part) {
  if (config_.communicator) backend_.all_reduce(part);
}

}  // namespace lb

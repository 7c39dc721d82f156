#include "model/decoder.h"

#include "model/require.h"

namespace lb {

Decoder::Decoder(const Config& config, Backend& backend)
    : config_(config),
      backend_(backend),
      weights_(backend),
      residual_(backend.make_residual(config.hidden_size)),
      normed_(backend.make_activations(config.hidden_size)),
      delta_(backend.make_activations(config.hidden_size)),
      qkv_(backend.make_activations(config.qkv_width())),
      attended_(backend.make_activations(config.query_width())),
      expanded_(backend.make_activations(config.intermediate_size)) {
  const int hidden = config.hidden_size;
  embedding_ = weights_.add_matrix(LB_EMBEDDING, 0, config.vocab_size, hidden);
  if (!config.uses_rope()) {
    position_embedding_ = weights_.add_matrix(LB_POSITION_EMBEDDING, 0, config.learned_positions, hidden);
  }
  for (int index = 0; index < config.layer_count; ++index) layers_.push_back(add_layer(index));
  final_norm_ = add_norm(LB_FINAL_NORM, LB_FINAL_NORM_BIAS, 0);
  head_ = config.tied_head ? embedding_ : weights_.add_matrix(LB_HEAD, 0, config.vocab_size, hidden);
}

Affine Decoder::add_norm(lb_weight name, lb_weight bias_name, int layer) {
  return {weights_.add_vector(name, layer, config_.hidden_size),
          config_.norm == LB_LAYER_NORM ? weights_.add_vector(bias_name, layer, config_.hidden_size) : nullptr};
}

Decoder::Layer Decoder::add_layer(int index) {
  const auto linear = [&](lb_weight name, lb_weight bias_name, bool biased, int rows, int columns,
                          Epilogue epilogue = Epilogue::kNone) {
    return Affine{weights_.add_matrix(name, index, rows, columns, epilogue),
                  biased ? weights_.add_vector(bias_name, index, rows) : nullptr};
  };
  const int hidden = config_.hidden_size, intermediate = config_.intermediate_size;
  Layer layer;
  layer.attention_norm = add_norm(LB_ATTENTION_NORM, LB_ATTENTION_NORM_BIAS, index);
  layer.qkv = linear(LB_QKV, LB_QKV_BIAS, config_.qkv_bias, config_.qkv_width(), hidden);
  if (config_.qk_norm) {
    layer.query_norm = weights_.add_vector(LB_QUERY_NORM, index, config_.head_size);
    layer.key_norm = weights_.add_vector(LB_KEY_NORM, index, config_.head_size);
  }
  layer.attention_out =
      linear(LB_ATTENTION_OUT, LB_ATTENTION_OUT_BIAS, config_.attention_out_bias, hidden, config_.query_width());
  layer.mlp_norm = add_norm(LB_MLP_NORM, LB_MLP_NORM_BIAS, index);
  layer.up = config_.gated
                 ? linear(LB_UP, LB_UP_BIAS, config_.mlp_bias, 2 * intermediate, hidden, Epilogue::kGatedActivation)
                 : linear(LB_UP, LB_UP_BIAS, config_.mlp_bias, intermediate, hidden, Epilogue::kActivation);
  layer.down = linear(LB_DOWN, LB_DOWN_BIAS, config_.mlp_bias, hidden, intermediate);
  return layer;
}

void Decoder::record_steps() {
  if (weights_.complete()) backend_.record_steps([this] { run_operations(nullptr); });
}

void Decoder::forward(const Step& step, int32_t* heartbeat) {
  require(weights_.complete(), "a step was submitted before all weights were written");
  if (backend_.begin_step(step)) run_operations(heartbeat);
  backend_.end_step();
}

void Decoder::run_operations(int32_t* heartbeat) {
  backend_.embed(*residual_, *embedding_, position_embedding_);
  for (int index = 0; index < config_.layer_count; ++index) {
    const Layer& layer = layers_[index];
    backend_.add_and_norm(*normed_, *residual_, index == 0 ? nullptr : delta_.get(), layer.attention_norm);
    backend_.project(*qkv_, *normed_, layer.qkv);
    backend_.rotate_and_cache(*qkv_, index, layer.query_norm, layer.key_norm);
    backend_.attend(*attended_, *qkv_, index);
    if (index == config_.layer_count - 1) {
      // The cache is complete, so from here on only the rows that give a token matter.
      backend_.keep_ordered_rows(*attended_);
      backend_.keep_ordered_rows(*residual_);
    }
    backend_.project(*delta_, *attended_, layer.attention_out);
    backend_.add_and_norm(*normed_, *residual_, delta_.get(), layer.mlp_norm);
    backend_.project(*expanded_, *normed_, layer.up);
    backend_.project(*delta_, *expanded_, layer.down);
    if (heartbeat) __atomic_fetch_add(heartbeat, 1, __ATOMIC_RELAXED);
  }
  backend_.add_and_norm(*normed_, *residual_, delta_.get(), final_norm_);
  backend_.sample(*normed_, *head_);
}

}  // namespace lb

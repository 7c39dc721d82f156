#include "reference/small_model.h"

#include <utility>

namespace lb::reference {
namespace {

constexpr float kEpsilon = 1e-5f;

Values rope_frequencies(double base, int dims) {
  Values frequencies;
  for (int at = 0; at < dims; at += 2) frequencies.push_back(float(std::pow(base, -1.0 * at / dims)));
  return frequencies;
}

lb_weight whole(int kind, int format, int rows, int columns) {
  lb_weight weight{};
  weight.kind = kind;
  weight.format = format;
  weight.rows = rows;
  weight.columns = weight.shard_columns.count = columns;
  return weight;
}

int count_rows(const std::vector<lb_span>& spans) {
  int count = 0;
  for (lb_span span : spans) count += span.count;
  return count;
}

}  // namespace

Config SmallModel::config() const {
  Config config(settings, ModelData(*this).view());
  config.block_count = block_count * int(config.cache_groups.size());
  config.state_slots = state.layer_count > 0 ? block_count : 0;
  return config;
}

StepData SmallModel::new_step() const {
  StepData step;
  step.windows.clear();
  for (const CacheGroup& group : config().cache_groups) step.windows.push_back(group.window);
  step.blocks_per_group = block_count;
  step.has_state = state.layer_count > 0;
  return step;
}

ModelData::ModelData(const SmallModel& model, int rank)
    : buffers{{model.hidden_size, true, false}}, model_(model), rank_(rank), ranks_(std::max(model.settings.ranks, 1)) {
  for (int pair = 0; pair < kMaxHeadSize / 2; ++pair) axes_.push_back(pair % 3);
  const bool two_groups = model.windows[0] != model.windows[1] || model.second_head_size != 0;
  add_cache_group(two_groups ? 1 : model.layer_count, model.head_size, model.windows[0]);
  if (two_groups)
    add_cache_group(1, model.second_head_size ? model.second_head_size : model.head_size, model.windows[1]);

  const int hidden = model.hidden_size, most_tokens = ceil_div(model.vocab_size, ranks_);
  const auto add_table = [&](int rows, std::vector<lb_span> shard_rows) {
    return add_weight({LB_MATRIX, model.weight_format, 0, 0, rows, hidden, nullptr, 0, {0, hidden}, false, false},
                      shard_rows);
  };
  const std::vector<lb_span> tokens{{rank * most_tokens, std::min(most_tokens, model.vocab_size - rank * most_tokens)}};
  const int table = add_table(model.vocab_size, tokens), positions = model.learned_positions;
  const int position_table =
      positions ? add_table(positions, std::vector<lb_span>(rank == 0, {0, positions})) : LB_NONE;
  const Affine final_norm = add_norm_weights();
  const int head = model.tied_head ? table : add_table(model.vocab_size, tokens);

  add_op(LB_OP_EMBED).embed = {residual_, table, position_table, model.embedding_scale, model.token_scale, LB_NONE};
  all_reduce(residual_);
  const int inputs = model.layer_input_size ? layer_inputs() : LB_NONE;
  int delta = LB_NONE;
  for (int layer = 0; layer < model.layer_count; ++layer) {
    if (layer == 1 && model.shared_cache) select_sampled_rows({delta, inputs});
    const int normed = norm(add_norm_weights(), delta);
    delta = layer < model.state.layer_count ? gated_delta(normed, layer)
            : model.latent_size             ? latent_attention(normed, layer)
                                            : attention(normed, layer);
    if (model.post_norms) delta = post_norm(delta);
    delta = all_reduce(mlp(norm(add_norm_weights(), delta), layer == 1 ? model.expert_count : 0));
    if (inputs != LB_NONE) delta = layer_input_branch(inputs, layer, delta);
    if (layer == 0 && model.encoder.deep_stack) add_op(LB_OP_ADD_ENCODED).add_encoded = {residual_, 1};
  }
  sample(delta, final_norm, head);
  if (model.encoder.max_rows == 0) return;
  ops.swap(encoder_ops);
  add_encoder();
  ops.swap(encoder_ops);
}

lb_model ModelData::view() const {
  lb_state_shape state = model_.state;
  state.key_head_count /= ranks_;
  state.value_head_count /= ranks_;
  return {weights.data(),
          buffers.data(),
          cache_groups.data(),
          ropes.data(),
          int(weights.size()),
          int(buffers.size()),
          int(cache_groups.size()),
          int(ropes.size()),
          model_.vocab_size,
          {ops.data(), int(ops.size())},
          {encoder_ops.data(), int(encoder_ops.size())},
          model_.encoder.max_rows,
          state};
}

std::vector<std::pair<lb_slab, Values>> ModelData::random_weights() const {
  Random random(7);
  std::vector<std::pair<lb_slab, Values>> slabs;
  for (const lb_weight& weight : weights) {
    const int index = int(slabs.size()), rows = weight.rows * std::max(weight.experts, 1);
    const float spread = weight.kind == LB_VECTOR ? 0.5f : 2 / std::sqrt(float(weight.columns));
    slabs.push_back({{index, LB_F32, 0, rows, weight.columns, false},
                     random.weights(rows * weight.columns, spread, means_[size_t(index)])});
  }
  return slabs;
}

int ModelData::add_weight(lb_weight weight, std::vector<lb_span> shard_rows, float mean) {
  weight.shard_row_count = int(shard_rows.size());
  weight.shard_rows = spans_.emplace_back(std::move(shard_rows)).data();
  weights.push_back(weight);
  means_.push_back(mean);
  return int(weights.size()) - 1;
}

int ModelData::add_vector(int size, float mean) {
  return add_weight({LB_VECTOR, LB_F32, 0, 0, size, 1, nullptr, 0, {0, 1}, false, false}, {{0, size}}, mean);
}

int ModelData::add_shared_vector(std::vector<lb_span> shard_rows, int size, float mean, int experts) {
  lb_weight weight = whole(LB_VECTOR, LB_F32, size, 1);
  weight.experts = experts;
  return add_weight(weight, std::move(shard_rows), mean);
}

int ModelData::add_buffer(int width, bool is_residual) {
  buffers.push_back({width, is_residual, false});
  return int(buffers.size()) - 1;
}

ModelData::Affine ModelData::add_norm_weights() {
  return {add_vector(model_.hidden_size, 1 - model_.norm_offset),
          model_.layer_norm ? add_vector(model_.hidden_size) : LB_NONE};
}

ModelData::Affine ModelData::add_matrix(lb_weight weight, std::vector<lb_span> shard_rows, bool biased) {
  weight.format = model_.quantized_format == LB_NONE ? model_.weight_format : model_.quantized_format;
  weight.group_size = model_.group_size;
  weight.has_zeros = weight.format == LB_INT4;
  const int matrix = add_weight(weight, shard_rows);
  if (!biased) return {matrix, LB_NONE};
  // The outputs of a row-parallel matrix are summed, so one rank adds the bias for all.
  if (weight.shard_columns.count < weight.columns && rank_ > 0) shard_rows.clear();
  return {matrix, add_weight({LB_VECTOR, LB_F32, 0, 0, weight.rows, 1, nullptr, 0, {0, 1}, false, false}, shard_rows)};
}

void ModelData::add_cache_group(int layer_count, int head_size, int window) {
  const int kv_heads = model_.latent_size ? 1 : std::max(model_.kv_head_count / ranks_, 1);
  cache_groups.push_back({layer_count, model_.head_count / ranks_, kv_heads, head_size, window, model_.cache_format,
                          model_.latent_size, model_.bidirectional});
  const int dims = model_.rotary_dims ? model_.rotary_dims : head_size - model_.latent_size;
  ropes.push_back({frequencies_.emplace_back(rope_frequencies(model_.rope_base, dims)).data(),
                   frequencies_.emplace_back(rope_frequencies(model_.long_rope_base, dims)).data(),
                   model_.mrope ? axes_.data() : nullptr, dims / 2, model_.rope_scale, model_.pair_distance});
}

lb_op_params& ModelData::add_op(lb_op_kind kind) { return ops.emplace_back(lb_op{kind, {}}).params; }

int ModelData::norm(Affine with, int delta) {
  const int out = add_buffer(model_.hidden_size);
  add_op(LB_OP_NORM).norm = {
      out, residual_, delta, with.weight, with.bias, model_.residual_scale, kEpsilon, model_.norm_offset, 1, 0};
  return out;
}

int ModelData::linear(int in, Affine with, int width, int activation) {
  const int out = add_buffer(width);
  add_op(LB_OP_LINEAR).linear = {out, in, with.weight, with.bias, activation};
  return out;
}

int ModelData::all_reduce(int buffer) {
  if (ranks_ > 1) add_op(LB_OP_ALL_REDUCE).all_reduce = {buffer};
  return buffer;
}

std::vector<lb_span> ModelData::share_heads(const std::vector<Heads>& axes) const {
  std::vector<lb_span> spans;
  int first = 0;
  for (const auto [count, size] : axes) {
    spans.push_back({first + rank_ * count / ranks_ * size, std::max(count / ranks_, 1) * size});
    first += count * size;
  }
  return spans;
}

int ModelData::Heads::total(const std::vector<Heads>& axes) {
  int rows = 0;
  for (const auto [count, size] : axes) rows += count * size;
  return rows;
}

int ModelData::head_vector(const std::vector<Heads>& axes, float mean) {
  return add_shared_vector(share_heads(axes), Heads::total(axes), mean);
}

int ModelData::head_linear(int in, const std::vector<Heads>& axes, bool biased) {
  const std::vector<lb_span> rows = share_heads(axes);
  return linear(in, add_matrix(whole(LB_MATRIX, 0, Heads::total(axes), model_.hidden_size), rows, biased),
                count_rows(rows));
}

int ModelData::whole_linear(int in, int outputs, int activation) {
  const int matrix =
      add_weight(whole(LB_MATRIX, model_.weight_format, outputs, buffers[size_t(in)].width), {{0, outputs}});
  return linear(in, {matrix, LB_NONE}, outputs, activation);
}

int ModelData::copy(int in, bool clamped) {
  const int out = add_buffer(buffers[size_t(in)].width);
  add_op(LB_OP_COPY).copy = {out, in, 0, clamped ? add_vector(1, -0.7f) : LB_NONE,
                             clamped ? add_vector(1, 0.7f) : LB_NONE};
  return out;
}

int ModelData::layer_inputs() {
  const int size = model_.layer_input_size, width = size * model_.layer_count;
  const lb_span tokens = weights[0].shard_rows[0];
  const int table = add_weight(whole(LB_PLAIN_MATRIX, model_.weight_format, model_.vocab_size, width), {tokens});
  const int inputs = add_buffer(width, true), normed = add_buffer(width);
  add_op(LB_OP_EMBED).embed = {inputs, table, LB_NONE, 0.7f, 4, model_.vocab_size - 2};
  all_reduce(inputs);
  const int projected = whole_linear(copy(residual_), width);
  add_op(LB_OP_NORM).norm = {normed, projected, LB_NONE, add_vector(size, 1), LB_NONE, 1, kEpsilon, 0, 0.7f, size};
  add_op(LB_OP_ADD).add = {inputs, normed, LB_NONE, LB_NONE};
  return inputs;
}

int ModelData::layer_input_branch(int inputs, int layer, int delta) {
  add_op(LB_OP_ADD).add = {residual_, delta, LB_NONE, LB_NONE};
  const int gated = whole_linear(copy(residual_), model_.layer_input_size, LB_GELU_TANH);
  add_op(LB_OP_GATE).gate = {gated, inputs, layer * model_.layer_input_size, LB_IDENTITY};
  return whole_linear(gated, model_.hidden_size);
}

// It leaves no delta.
int ModelData::post_norm(int delta) {
  const int normed = add_buffer(model_.hidden_size);
  add_op(LB_OP_NORM).norm = {normed, delta, LB_NONE, LB_NONE, LB_NONE, 1, kEpsilon, 0, 0.8f, 0};
  add_op(LB_OP_ADD).add = {residual_, normed, LB_NONE, add_vector(1, 0.6f)};
  return LB_NONE;
}

int ModelData::attention_output(int attended) {
  const int hidden = model_.hidden_size, inputs = buffers[size_t(attended)].width * ranks_;
  const Affine with = add_matrix(
      {LB_MATRIX, 0, 0, 0, hidden, inputs, nullptr, 0, {rank_ * inputs / ranks_, inputs / ranks_}, false, false},
      {{0, hidden}}, model_.attention_out_bias);
  return all_reduce(linear(attended, with, hidden));
}

int ModelData::attention(int in, int layer) {
  const bool shares = model_.shared_cache && layer == 1;
  const int owner = shares ? 0 : layer, projections = shares ? LB_Q : model_.projections;
  const int group = owner % int(cache_groups.size()), group_layer = owner / int(cache_groups.size());
  const lb_cache_group own = cache_groups[size_t(group)];
  const int size = own.head_size;
  const Heads queries{model_.head_count, size}, keys{model_.kv_head_count, size};
  std::vector<Heads> axes{queries, keys, keys};
  axes.resize(size_t(3 - projections));
  if (model_.output_gate) axes.push_back(queries);
  const int qkv = head_linear(in, axes, model_.qkv_bias), attended = add_buffer(own.head_count * size);
  const int squares = model_.qk_norm_all_heads ? add_buffer(2, true) : LB_NONE;
  if (squares != LB_NONE) {
    add_op(LB_OP_MEAN_SQUARES).mean_squares = {squares, qkv, group};
    all_reduce(squares);
  }
  const auto head_norm = [&](Heads heads) {
    if (squares != LB_NONE) return head_vector({heads}, 1 - model_.norm_offset);
    return model_.qk_norm ? add_vector(size, 1 - model_.norm_offset) : LB_NONE;
  };
  const int rope = model_.learned_positions ? LB_NONE : group, query_norm = head_norm(queries),
            key_norm = head_norm(keys);
  add_op(LB_OP_ROPE_AND_CACHE).rope_and_cache = {qkv,      group,    group_layer,        rope,        query_norm,
                                                 key_norm, kEpsilon, model_.norm_offset, projections, model_.value_norm,
                                                 squares,  0.3f,     model_.query_period};
  const double scale = model_.attention_scale > 0 ? model_.attention_scale : 1 / std::sqrt(double(size));
  const int sinks = model_.sinks ? head_vector({{model_.head_count, 1}}, 1) : LB_NONE;
  add_op(LB_OP_ATTENTION).attention = {attended, qkv, group, group_layer, scale, model_.attention_softcap, sinks};
  if (model_.output_gate)
    add_op(LB_OP_GATE).gate = {attended, qkv, buffers[size_t(qkv)].width - own.head_count * size, LB_SIGMOID};
  return attention_output(attended);
}

int ModelData::latent_attention(int in, int layer) {
  const lb_cache_group own = cache_groups[0];
  const int key_size = model_.latent_key_size, value_size = model_.latent_value_size;
  const int query_size = key_size + own.head_size - own.latent_size;
  const int queries = head_linear(in, {{model_.head_count, query_size}}), latent = whole_linear(in, own.head_size);
  const std::vector<Heads> rows{{model_.head_count, key_size + value_size}};
  const int weight =
      add_weight(whole(LB_PLAIN_MATRIX, model_.weight_format, Heads::total(rows), own.latent_size), share_heads(rows));
  const int qkv = add_buffer((own.head_count + 1) * own.head_size),
            attended = add_buffer(own.head_count * own.latent_size);
  const int out = add_buffer(own.head_count * value_size);
  add_op(LB_OP_LATENT_QUERIES).latent_queries = {qkv, queries, latent, weight, 0};
  add_op(LB_OP_ROPE_AND_CACHE).rope_and_cache = {
      qkv, 0, layer, 0, LB_NONE, add_vector(own.latent_size, 1), kEpsilon, 0, LB_QK, false, LB_NONE, 0, 0};
  add_op(LB_OP_ATTENTION).attention = {attended, qkv, 0, layer, 1 / std::sqrt(double(query_size)), 0, LB_NONE};
  add_op(LB_OP_LATENT_VALUES).latent_values = {out, attended, weight, 0};
  return attention_output(out);
}

int ModelData::gated_delta(int in, int layer) {
  const auto [layers, key_heads, value_heads, key_size, value_size, taps] = model_.state;
  const Heads keys{key_heads, key_size}, values{value_heads, value_size}, each{value_heads, 1};
  const Heads key_taps{key_heads, key_size * taps}, value_taps{value_heads, value_size * taps};
  const int qkvz = head_linear(in, {keys, keys, values, values}), ba = head_linear(in, {each, each});
  const int out = add_buffer(value_heads / ranks_ * value_size);
  add_op(LB_OP_GATED_DELTA).gated_delta = {out,
                                           qkvz,
                                           ba,
                                           layer,
                                           head_vector({key_taps, key_taps, value_taps}),
                                           head_vector({each}, -2),
                                           head_vector({each}),
                                           add_vector(value_size, 1),
                                           kEpsilon};
  return attention_output(out);
}

int ModelData::mlp(int in, int experts) {
  const int hidden = model_.hidden_size, width = experts ? model_.expert_size : model_.intermediate_size;
  const auto edge = [&](int rank) { return std::min(ceil_div(width, 8) * rank / ranks_ * 8, width); };
  const lb_span own{edge(rank_), edge(rank_ + 1) - edge(rank_)};
  const bool gated = model_.gated, biased = model_.mlp_bias && !experts;
  const Affine up =
      add_matrix({gated ? LB_GATED_MATRIX : LB_MATRIX,
                  0,
                  0,
                  experts,
                  gated ? 2 * width : width,
                  hidden,
                  nullptr,
                  0,
                  {0, hidden},
                  false,
                  false},
                 gated ? std::vector<lb_span>{own, {width + own.first, own.count}} : std::vector<lb_span>{own}, biased);
  const Affine down =
      add_matrix({LB_MATRIX, 0, 0, experts, hidden, width, nullptr, 0, own, false, false}, {{0, hidden}}, biased);
  if (!experts) return linear(linear(in, up, own.count, model_.activation), down, hidden);
  return moe(in, up.weight, down.weight);
}

int ModelData::moe(int in, int gate_up, int down) {
  const SmallRouting& routing = model_.routing;
  const int hidden = model_.hidden_size, experts = model_.expert_count;
  const int router = add_weight(whole(LB_MATRIX, model_.weight_format, experts, hidden), {{0, experts}});
  const int router_in = routing.own_input ? norm(add_norm_weights(), LB_NONE) : in;
  const auto per_expert = [&](bool wanted, float mean) { return wanted ? add_vector(experts, mean) : LB_NONE; };
  const auto biases = [&](int matrix, bool applies) {
    const lb_weight of = weights[size_t(matrix)];
    if (!routing.biases) return int{LB_NONE};
    return add_shared_vector({of.shard_rows, of.shard_rows + (applies ? of.shard_row_count : 0)}, of.rows, 0, experts);
  };
  const int out = add_buffer(hidden);
  add_op(LB_OP_MOE).moe = {out,
                           in,
                           router,
                           gate_up,
                           down,
                           model_.activation,
                           model_.top_k,
                           model_.renormalize_experts,
                           router_in,
                           per_expert(routing.biases, 0),
                           per_expert(routing.choice_bias, -0.6f),
                           per_expert(routing.expert_scales, 1),
                           biases(gate_up, true),
                           biases(down, rank_ == 0),
                           routing.scoring,
                           routing.group_count,
                           routing.top_groups,
                           routing.group_ranked_by,
                           routing.scale,
                           routing.swiglu_limit,
                           1.5f};
  if (!routing.shared_expert) return out;
  const int shared = mlp(in, 0), gate = whole_linear(in, 1);
  add_op(LB_OP_GATE).gate = {shared, gate, 0, LB_SIGMOID};
  add_op(LB_OP_ADD).add = {out, shared, LB_NONE, LB_NONE};
  return out;
}

void ModelData::select_sampled_rows(std::vector<int> live) {
  live.push_back(residual_);
  for (int buffer : live) {
    if (buffer != LB_NONE) add_op(LB_OP_SELECT_SAMPLED_ROWS).select_sampled_rows = {buffer};
  }
}

void ModelData::sample(int delta, Affine final_norm, int head) {
  if (!model_.shared_cache) select_sampled_rows({delta});
  const int normed = norm(final_norm, delta);
  add_op(LB_OP_SAMPLE).sample = {normed, head, model_.logit_scale, model_.logit_softcap};
}

void ModelData::add_encoder() {
  const SmallEncoder& encoder = model_.encoder;
  const int hidden = model_.hidden_size, size = SmallEncoder::kPatchSize, values = 3 * encoder.frames * size * size;
  const auto add_table = [&](int rows, int columns) {
    return add_weight({LB_MATRIX, model_.weight_format, 0, 0, rows, columns, nullptr, 0, {0, columns}, false, false},
                      {{0, rows}});
  };
  const int patches = add_buffer(values);
  add_op(LB_OP_PATCHES).patches = {
      patches, size, encoder.frames, {0.008f, 0.01f, 0.012f}, {-1, -1.2f, -1.5f}, encoder.channels_last};
  const int projected = linear(patches, {add_table(hidden, values), add_vector(hidden)}, hidden);
  residual_ = add_buffer(hidden, true);
  add_op(LB_OP_EMBED_PATCHES).embed_patches = {
      residual_, projected, encoder.class_token ? add_vector(hidden) : LB_NONE,
      encoder.learned_positions ? add_table(SmallEncoder::kPositions, hidden) : LB_NONE};
  if (encoder.first_norm) {
    residual_ = norm(add_norm_weights(), LB_NONE);
    buffers[size_t(residual_)].is_residual = true;
  }
  buffers[size_t(residual_)].holds_piece = true;

  const int rope = encoder.rope ? int(ropes.size()) : LB_NONE;
  // The axes go 0, 1, 2, and an encoder's third position is always 0.
  ropes.push_back({frequencies_.emplace_back(rope_frequencies(100, encoder.head_size)).data(), nullptr, axes_.data(),
                   encoder.head_size / 2, 1, encoder.pair_distance});
  const auto add = [&](int delta) {
    add_op(LB_OP_ADD).add = {residual_, delta, encoder.branch_gains ? add_vector(hidden, 1) : LB_NONE, LB_NONE};
  };
  for (int layer = 0; layer < 2; ++layer) {
    const int attended = encoder_attention(norm(add_norm_weights(), LB_NONE), rope, encoder.windowed && layer == 0);
    const int expanded =
        all_reduce(mlp(norm(add_norm_weights(), encoder.clamped ? copy(attended, true) : attended), 0));
    add(encoder.clamped ? copy(expanded, true) : expanded);
    if (layer == 1 || encoder.deep_stack) store_encoded(1 - layer);
  }
}

int ModelData::encoder_attention(int in, int rope, bool windowed) {
  const int size = model_.encoder.head_size, norm_size = model_.encoder.qk_norm_heads * size;
  const Heads heads{model_.head_count, size};
  const int qkv = head_linear(in, {heads, heads, heads}, model_.qkv_bias),
            attended = add_buffer(model_.head_count / ranks_ * size);
  buffers[size_t(qkv)].holds_piece = true;
  const auto qk_norm = [&] { return norm_size ? add_vector(norm_size, 1) : LB_NONE; };
  add_op(LB_OP_ENCODER_ROPE).encoder_rope = {
      qkv, size, rope, qk_norm(), qk_norm(), kEpsilon, model_.encoder.value_norm};
  add_op(LB_OP_ENCODER_ATTENTION).encoder_attention = {attended, qkv, size, windowed, 1 / std::sqrt(double(size))};
  return attention_output(attended);
}

void ModelData::store_encoded(int plane) {
  const int hidden = model_.hidden_size, factor = model_.encoder.merge_factor;
  const bool pools = model_.encoder.pools;
  const int width = pools ? hidden : factor * hidden;
  const int merged = add_buffer(width), normed = add_buffer(width);
  add_op(LB_OP_MERGE).merge = {merged,
                               residual_,
                               pools ? factor : 0,
                               pools ? add_vector(hidden) : LB_NONE,
                               pools ? add_vector(hidden, 1) : LB_NONE,
                               1.5f};
  add_op(LB_OP_NORM).norm = {normed, merged, LB_NONE, add_vector(width, 1), add_vector(width), 1, kEpsilon, 0, 1, 0};
  const Affine projector =
      add_matrix({LB_MATRIX, 0, 0, 0, hidden, width, nullptr, 0, {0, width}, false, false}, {{0, hidden}}, true);
  const int projected = linear(normed, projector, hidden);
  add_op(LB_OP_STORE_ENCODED).store_encoded = {projected, plane};
}

RankModels::RankModels(const SmallModel& model) {
  for (int rank = 0; rank < model.settings.ranks; ++rank) views.push_back(data.emplace_back(model, rank).view());
}

}  // namespace lb::reference

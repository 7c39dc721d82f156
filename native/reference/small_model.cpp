#include "reference/small_model.h"

#include <utility>

namespace lb::reference {
namespace {

constexpr int kResidual = 0;  // the first buffer
constexpr float kEpsilon = 1e-5f;

Values rope_frequencies(double base, int dims) {
  Values frequencies;
  for (int at = 0; at < dims; at += 2) frequencies.push_back(float(std::pow(base, -1.0 * at / dims)));
  return frequencies;
}

}  // namespace

Config SmallModel::config() const {
  Config config(settings, ModelData(*this).view());
  config.block_count = block_count * int(config.cache_groups.size());
  return config;
}

StepData SmallModel::new_step() const {
  StepData step;
  step.windows.clear();
  for (const CacheGroup& group : config().cache_groups) step.windows.push_back(group.window);
  step.blocks_per_group = block_count;
  return step;
}

ModelData::ModelData(const SmallModel& model, int rank)
    : buffers{{model.hidden_size, true}}, model_(model), rank_(rank), ranks_(std::max(model.settings.ranks, 1)) {
  for (int pair = 0; pair < kMaxHeadSize / 2; ++pair) axes_.push_back(pair % 3);
  const bool two_groups = model.windows[0] != model.windows[1] || model.second_head_size != 0;
  add_cache_group(two_groups ? 1 : model.layer_count, model.head_size, model.windows[0]);
  if (two_groups)
    add_cache_group(1, model.second_head_size ? model.second_head_size : model.head_size, model.windows[1]);

  const int hidden = model.hidden_size, most_tokens = ceil_div(model.vocab_size, ranks_);
  const auto add_table = [&](int rows, std::vector<lb_span> shard_rows) {
    return add_weight({LB_MATRIX, model.weight_format, 0, 0, rows, hidden, nullptr, 0, {0, hidden}}, shard_rows);
  };
  const std::vector<lb_span> tokens{{rank * most_tokens, std::min(most_tokens, model.vocab_size - rank * most_tokens)}};
  const int table = add_table(model.vocab_size, tokens), positions = model.learned_positions;
  const int position_table =
      positions ? add_table(positions, std::vector<lb_span>(rank == 0, {0, positions})) : LB_NONE;
  const Affine final_norm = add_norm_weights();
  const int head = model.tied_head ? table : add_table(model.vocab_size, tokens);

  add_op(LB_OP_EMBED).embed = {kResidual, table, position_table, model.embedding_scale};
  all_reduce(kResidual);
  int delta = LB_NONE;
  for (int layer = 0; layer < model.layer_count; ++layer) {
    delta = attention(norm(add_norm_weights(), delta), layer);
    delta = mlp(norm(add_norm_weights(), delta), layer == 1 ? model.expert_count : 0);
    if (layer > 0 || !model.early_exit_graph) continue;
    const std::vector<lb_op> first_layer = ops;
    sample(delta, final_norm, head);
    early_exit_ops = std::exchange(ops, first_layer);
  }
  sample(delta, final_norm, head);
  graphs_.push_back({ops.data(), int(ops.size())});
  if (model.early_exit_graph) graphs_.push_back({early_exit_ops.data(), int(early_exit_ops.size())});
}

lb_model ModelData::view() const {
  return {weights.data(),    buffers.data(),      cache_groups.data(), ropes.data(),
          graphs_.data(),    int(weights.size()), int(buffers.size()), int(cache_groups.size()),
          int(ropes.size()), int(graphs_.size()), model_.vocab_size};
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
  return add_weight({LB_VECTOR, LB_F32, 0, 0, size, 1, nullptr, 0, {0, 1}}, {{0, size}}, mean);
}

int ModelData::add_buffer(int width) {
  buffers.push_back({width, false});
  return int(buffers.size()) - 1;
}

ModelData::Affine ModelData::add_norm_weights() {
  return {add_vector(model_.hidden_size, 1), model_.layer_norm ? add_vector(model_.hidden_size) : LB_NONE};
}

ModelData::Affine ModelData::add_matrix(lb_weight weight, std::vector<lb_span> shard_rows, bool biased) {
  weight.format = model_.quantized_format == LB_NONE ? model_.weight_format : model_.quantized_format;
  weight.group_size = model_.group_size;
  const int matrix = add_weight(weight, shard_rows);
  if (!biased) return {matrix, LB_NONE};
  // The outputs of a row-parallel matrix are summed, so one rank adds the bias for all.
  if (weight.shard_columns.count < weight.columns && rank_ > 0) shard_rows.clear();
  return {matrix, add_weight({LB_VECTOR, LB_F32, 0, 0, weight.rows, 1, nullptr, 0, {0, 1}}, shard_rows)};
}

void ModelData::add_cache_group(int layer_count, int head_size, int window) {
  cache_groups.push_back({layer_count, model_.head_count / ranks_, std::max(model_.kv_head_count / ranks_, 1),
                          head_size, window, model_.cache_format});
  const int dims = model_.rotary_dims ? model_.rotary_dims : head_size;
  ropes.push_back({frequencies_.emplace_back(rope_frequencies(model_.rope_base, dims)).data(),
                   frequencies_.emplace_back(rope_frequencies(model_.long_rope_base, dims)).data(),
                   model_.mrope ? axes_.data() : nullptr, dims / 2, model_.rope_scale});
}

lb_op_params& ModelData::add_op(lb_op_kind kind) { return ops.emplace_back(lb_op{kind, {}}).params; }

int ModelData::norm(Affine with, int delta) {
  const int out = add_buffer(model_.hidden_size);
  add_op(LB_OP_NORM).norm = {out, kResidual, delta, with.weight, with.bias, model_.residual_scale, kEpsilon};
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

int ModelData::attention(int in, int layer) {
  const int group = layer % int(cache_groups.size()), group_layer = layer / int(cache_groups.size());
  const lb_cache_group own = cache_groups[size_t(group)];
  const int hidden = model_.hidden_size, size = own.head_size;
  const int all_queries = model_.head_count * size, all_keys = model_.kv_head_count * size;
  const lb_span queries{rank_ * own.head_count * size, own.head_count * size};
  const lb_span keys{all_queries + rank_ * model_.kv_head_count / ranks_ * size, own.kv_head_count * size};

  const Affine qkv_weights =
      add_matrix({LB_MATRIX, 0, 0, 0, all_queries + 2 * all_keys, hidden, nullptr, 0, {0, hidden}},
                 {queries, keys, {keys.first + all_keys, keys.count}}, model_.qkv_bias);
  const int qkv = linear(in, qkv_weights, queries.count + 2 * keys.count), attended = add_buffer(queries.count);
  const auto head_norm = [&] { return model_.qk_norm ? add_vector(size, 1) : LB_NONE; };
  const int rope = model_.learned_positions ? LB_NONE : group, query_norm = head_norm(), key_norm = head_norm();
  add_op(LB_OP_ROPE_AND_CACHE).rope_and_cache = {qkv, group, group_layer, rope, query_norm, key_norm, kEpsilon};
  const double scale = model_.attention_scale > 0 ? model_.attention_scale : 1 / std::sqrt(double(size));
  add_op(LB_OP_ATTENTION).attention = {attended, qkv, group, group_layer, scale};
  const Affine out = add_matrix({LB_MATRIX, 0, 0, 0, hidden, all_queries, nullptr, 0, queries}, {{0, hidden}},
                                model_.attention_out_bias);
  return all_reduce(linear(attended, out, hidden));
}

int ModelData::mlp(int in, int experts) {
  const int hidden = model_.hidden_size, width = experts ? model_.expert_size : model_.intermediate_size;
  const auto edge = [&](int rank) { return std::min(ceil_div(width, 8) * rank / ranks_ * 8, width); };
  const lb_span own{edge(rank_), edge(rank_ + 1) - edge(rank_)};
  const bool gated = model_.gated, biased = model_.mlp_bias && !experts;
  const Affine up = add_matrix(
      {gated ? LB_GATED_MATRIX : LB_MATRIX, 0, 0, experts, gated ? 2 * width : width, hidden, nullptr, 0, {0, hidden}},
      gated ? std::vector<lb_span>{own, {width + own.first, own.count}} : std::vector<lb_span>{own}, biased);
  const Affine down = add_matrix({LB_MATRIX, 0, 0, experts, hidden, width, nullptr, 0, own}, {{0, hidden}}, biased);
  if (!experts) return all_reduce(linear(linear(in, up, own.count, model_.activation), down, hidden));

  const int router =
      add_weight({LB_MATRIX, model_.weight_format, 0, 0, experts, hidden, nullptr, 0, {0, hidden}}, {{0, experts}});
  const int out = add_buffer(hidden);
  add_op(LB_OP_MOE).moe = {
      out, in, router, up.weight, down.weight, model_.activation, model_.top_k, model_.renormalize_experts};
  return all_reduce(out);
}

void ModelData::sample(int delta, Affine final_norm, int head) {
  for (int buffer : {kResidual, delta}) add_op(LB_OP_SELECT_SAMPLED_ROWS).select_sampled_rows = {buffer};
  const int normed = norm(final_norm, delta);
  add_op(LB_OP_SAMPLE).sample = {normed, head, model_.logit_scale};
}

RankModels::RankModels(const SmallModel& model) {
  for (int rank = 0; rank < model.settings.ranks; ++rank) views.push_back(data.emplace_back(model, rank).view());
}

}  // namespace lb::reference

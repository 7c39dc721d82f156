#include "reference/seeded.h"

#include <numeric>

namespace lb::reference {

Values Random::values(int count, float spread, float centre) {
  Values values(size_t(count), centre);
  for (float& value : values) value += spread * (2 * unit() - 1);
  return values;
}

Values Random::weights(int count, float spread, float centre) {
  Values rounded = values(count, spread, centre);
  for (float& value : rounded) value = bit_cast<float>(bit_cast<uint32_t>(value) & 0xffff0000u);
  return rounded;
}

std::vector<int32_t> Random::ints(int count, int limit) {
  std::vector<int32_t> ints(size_t(count), 0);
  for (int32_t& value : ints) value = below(limit);
  return ints;
}

std::vector<int32_t> Random::permutation(int count) {
  std::vector<int32_t> request(size_t(count), 0);
  std::iota(request.begin(), request.end(), 0);
  for (int at = count - 1; at > 0; --at) std::swap(request[at], request[below(at + 1)]);
  return request;
}

SmallModel::SmallModel() {
  shape.vocab_size = 101;
  shape.hidden_size = 42;
  shape.intermediate_size = 75;
  shape.layer_count = 2;
  shape.head_count = 3;
  shape.kv_head_count = 1;
  shape.head_size = 16;
  shape.norm_epsilon = 1e-5f;
  shape.gated = shape.tied_head = true;
  shape.rope_scale = 1;
}

Values SmallModel::rope_frequencies() const {
  Values frequencies;
  for (int at = 0; at < shape.head_size; at += 2)
    frequencies.push_back(float(std::pow(rope_base, -1.0 * at / shape.head_size)));
  return frequencies;
}

Config SmallModel::config() const {
  Config config(shape, rope_frequencies().data(), windows.data(), sparse_layers.data(), settings);
  config.block_count = block_count;
  return config;
}

std::unique_ptr<Backend> start(MakeBackend make, const Config& config) {
  auto backend = make(config);
  backend->allocate_cache(config.block_count);
  return backend;
}

std::vector<std::pair<lb_slab, Values>> random_weights(const Config& config) {
  Random random(7);
  std::vector<std::pair<lb_slab, Values>> weights;
  const auto add = [&](bool present, lb_weight name, int layer, int rows, int columns, float centre = 0) {
    const float spread = columns == 1 ? 0.5f : 2 / std::sqrt(float(columns));
    if (!present) return;
    weights.push_back({{name, layer, LB_F32, 0, rows, columns, false}, random.weights(rows * columns, spread, centre)});
  };
  const int hidden = config.hidden_size;
  const bool norm_bias = config.norm == LB_LAYER_NORM;
  add(true, LB_EMBEDDING, 0, config.vocab_size, hidden);
  add(!config.uses_rope(), LB_POSITION_EMBEDDING, 0, config.learned_positions, hidden);
  add(true, LB_FINAL_NORM, 0, hidden, 1, 1);
  add(norm_bias, LB_FINAL_NORM_BIAS, 0, hidden, 1);
  add(!config.tied_head, LB_HEAD, 0, config.vocab_size, hidden);
  for (int layer = 0; layer < config.layer_count; ++layer) {
    for (lb_weight norm : {LB_ATTENTION_NORM, LB_MLP_NORM}) add(true, norm, layer, hidden, 1, 1);
    for (lb_weight bias : {LB_ATTENTION_NORM_BIAS, LB_MLP_NORM_BIAS}) add(norm_bias, bias, layer, hidden, 1);
    for (lb_weight norm : {LB_QUERY_NORM, LB_KEY_NORM}) add(config.qk_norm, norm, layer, config.head_size, 1, 1);
    add(true, LB_QKV, layer, config.qkv_width(), hidden);
    add(config.qkv_bias, LB_QKV_BIAS, layer, config.qkv_width(), 1);
    add(true, LB_ATTENTION_OUT, layer, hidden, config.query_width());
    add(config.attention_out_bias, LB_ATTENTION_OUT_BIAS, layer, hidden, 1);
    const bool sparse = config.sparse[layer];
    const int experts = sparse ? config.expert_count : 1,
              width = sparse ? config.expert_size : config.intermediate_size;
    const int up_rows = width * (config.gated ? 2 : 1);
    add(sparse, LB_ROUTER, layer, experts, hidden);
    add(true, LB_UP, layer, experts * up_rows, hidden);
    add(config.mlp_bias, LB_UP_BIAS, layer, up_rows, 1);
    add(true, LB_DOWN, layer, experts * hidden, width);
    add(config.mlp_bias, LB_DOWN_BIAS, layer, hidden, 1);
  }
  return weights;
}

std::unique_ptr<Weight> make_vector(Backend& backend, const Values& values) {
  auto vector = backend.make_vector(int(values.size()));
  vector->write({0, 0, LB_F32, 0, int(values.size()), 1, false}, values.data());
  return vector;
}

lb_sample_request greedy_sample(int logprobs) {
  lb_sample_request request{};
  request.repetition_penalty = request.top_p = 1;
  request.logprobs = logprobs;
  return request;
}

lb_chunk& StepData::add_chunk(const std::vector<int32_t>& sequence, const int32_t* table, int block_size, int start,
                              int length, float rope_theta_scale) {
  rope_theta_scales.insert(rope_theta_scales.end(), size_t(length), rope_theta_scale);
  tokens.insert(tokens.end(), sequence.begin() + start, sequence.begin() + start + length);
  blocks.insert(blocks.end(), table, table + ceil_div(start + length, block_size));
  return chunks.emplace_back(lb_chunk{start, length, LB_NONE});
}

void StepData::embed(int offset, int count, const Values& rows) {
  const int first = int(tokens.size()) - chunks.back().length + offset;
  for (int at = first; at < first + count; ++at) embedded.push_back(at);
  embeddings.insert(embeddings.end(), rows.begin(), rows.end());
}

void StepData::add_sample(lb_sample_request request) {
  request.chunk = int(chunks.size()) - 1;
  samples.push_back(request);
}

lb_step StepData::view() const {
  return {chunks.data(),       tokens.data(),     rope_theta_scales.data(), blocks.data(),
          embedded.data(),     embeddings.data(), samples.data(),           biases.data(),
          histories.data(),    copies.data(),     int(chunks.size()),       int(embedded.size()),
          int(samples.size()), int(copies.size())};
}

}  // namespace lb::reference

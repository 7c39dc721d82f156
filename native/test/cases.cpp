#include "test/cases.h"

#include <algorithm>

namespace lb::test {

std::vector<SmallModel> model_variants() {
  SmallModel llama, qwen, gpt2;
  qwen.shape.qk_norm = qwen.shape.qkv_bias = qwen.shape.mlp_bias = true;
  qwen.shape.tied_head = false;
  qwen.shape.rope_scale = 1.1f;
  qwen.windows[0] = 9;
  qwen.settings.weight_format = LB_F16;
  gpt2.shape.norm = LB_LAYER_NORM;
  gpt2.shape.activation = LB_GELU_TANH;
  gpt2.shape.gated = false;
  gpt2.shape.qkv_bias = gpt2.shape.attention_out_bias = gpt2.shape.mlp_bias = true;
  gpt2.shape.learned_positions = 64;
  gpt2.shape.kv_head_count = 3;
  gpt2.settings.weight_format = LB_F32;
  return {llama, qwen, gpt2};
}

StepData ragged_step(const SmallModel& model, int sequences) {
  Random random(9);
  StepData data;
  const std::vector<int32_t> tables = random.permutation(model.block_count);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int length = sequence < 3 ? 30 : 1 + random.below(3);
    data.add_chunk(random.ints(length, model.shape.vocab_size), &tables[2 * sequence], 16, 0, length,
                   sequence == 0 ? 3 : 1);
    if (sequence == 0) data.rope_theta_scales.back() = 5;
    if (sequence < 2) data.embed(7 * sequence, 4, random.values(4 * model.shape.hidden_size, 1));
    if (sequence != 2) data.add_order(greedy_order(model.shape.vocab_size));
  }
  return data;
}

SmallModel attention_model(int heads, int kv_heads, int head_size, int block_size, int window, int cache_format) {
  describe_case("%d/%d heads of %d, blocks of %d, window %d, cache format %d", heads, kv_heads, head_size, block_size,
                window, cache_format);
  SmallModel model;
  model.shape.head_count = heads;
  model.shape.kv_head_count = kv_heads;
  model.shape.head_size = head_size;
  model.settings.block_size = block_size;
  model.settings.cache_format = cache_format;
  model.windows[1] = window;
  return model;
}

Values run_attention(MakeBackend make, const SmallModel& model, const std::vector<int>& lengths, int longest_chunk) {
  const Config config = model.config();
  const auto backend = start(make, config);
  const int width = config.qkv_width(), out_width = config.query_width();
  const auto qkv = backend->make_activations(width), out = backend->make_activations(out_width);
  Random random(5), cuts{unsigned(longest_chunk)};
  const auto query_norm = make_vector(*backend, random.values(config.head_size, 1, 2));
  const auto key_norm = make_vector(*backend, random.values(config.head_size, 1, 1));
  const int blocks_each = ceil_div(*std::max_element(lengths.begin(), lengths.end()), config.block_size);
  const int slots = blocks_each * int(lengths.size()) * config.block_size;
  const std::vector<int32_t> tables = random.permutation(slots / config.block_size), tokens(size_t(slots), 0);
  Step step;
  const auto store = [&](const StepData& data, const Values& rows) {
    step.read(data.view(), config, 0);
    backend->begin_step(step);
    qkv->assign(rows);
    backend->rotate_and_cache(*qkv, 1, config.qk_norm ? query_norm.get() : nullptr,
                              config.qk_norm ? key_norm.get() : nullptr);
  };
  StepData poison;
  poison.add_chunk(tokens, tables.data(), config.block_size, 0, slots);
  store(poison, Values(size_t(slots * width), NAN));

  std::vector<Values> inputs, outputs(lengths.size());
  for (int length : lengths) inputs.push_back(random.weights(length * width, 3));
  for (std::vector<int> done(lengths.size()); done != lengths;) {
    StepData data;
    Values rows;
    std::vector<size_t> owners;
    for (size_t owner = 0; owner < lengths.size(); ++owner) {
      const int length = std::min(1 + cuts.below(longest_chunk), lengths[owner] - done[owner]);
      if (length == 0) continue;
      data.add_chunk(tokens, &tables[owner * size_t(blocks_each)], config.block_size, done[owner], length);
      const auto first = inputs[owner].begin() + done[owner] * width;
      rows.insert(rows.end(), first, first + length * width);
      owners.insert(owners.end(), size_t(length), owner);
      done[owner] += length;
    }
    store(data, rows);
    backend->attend(*out, *qkv, 1);
    const Values result = out->values();
    auto next = result.begin();
    for (size_t owner : owners) {
      outputs[owner].insert(outputs[owner].end(), next, next + out_width);
      next += out_width;
    }
  }
  Values all;
  for (const Values& output : outputs) all.insert(all.end(), output.begin(), output.end());
  return all;
}

Values Product::run(MakeBackend make, const Values& input) const {
  describe_case("%zu x %d x %d, format %d, epilogue %d", input.size() / size_t(inputs), outputs, inputs, format,
                int(epilogue));
  SmallModel model;
  model.settings.weight_format = format;
  model.settings.cache_format = cache_format;
  model.shape.activation = activation;
  model.settings.threads = threads;
  const Config config = model.config();
  const auto backend = start(make, config);
  const int rows = epilogue == Epilogue::kGatedActivation ? 2 * outputs : outputs;
  Random random(1);
  const auto matrix = backend->make_matrix(rows, inputs, epilogue);
  const auto write = [&](int first_row, int count, bool transposed) {
    matrix->write({0, 0, LB_F32, first_row, count, inputs, transposed},
                  random.weights(count * inputs, 3 / std::sqrt(float(inputs))).data());
  };
  write(0, rows / 2, false);
  write(rows / 2, rows - rows / 2, true);
  const auto bias = make_vector(*backend, random.weights(rows, 1));
  const auto in = backend->make_activations(inputs), out = backend->make_activations(outputs);
  in->assign(input);
  backend->project(*out, *in, {matrix.get(), biased ? bias.get() : nullptr});
  return out->values();
}

lb_order random_order(Random& random, int vocab, StepData& lists) {
  const auto sometimes = [&](auto on, decltype(on) off) { return random.below(2) ? on : off; };
  lb_order order = greedy_order(random.below(std::min(vocab, 5) + 2) - 1);
  order.history_length = sometimes(random.below(200), 0);
  for (int token : random.ints(order.history_length, vocab)) lists.histories.push_back(token);
  order.bias_count = random.below(5);
  for (int token : random.ints(order.bias_count, vocab)) lists.biases.push_back({token, sometimes(4.0f, -INFINITY)});
  order.prompt_length = random.below(100);
  order.repetition_penalty = sometimes(1.7f, 1);
  order.frequency_penalty = sometimes(0.6f, 0);
  order.presence_penalty = sometimes(-0.8f, 0);
  order.temperature = random.below(4) ? 0.2f + 2 * random.unit() : 0;
  order.min_p = sometimes(0.3f * random.unit(), 0);
  order.top_k = sometimes(random.below(40), 0);
  order.top_p = sometimes(random.unit(), 1);
  order.uniform = random.unit();
  order.scores_beam = order.temperature == 0 && order.logprobs != LB_NONE && random.below(2);
  return order;
}

}  // namespace lb::test

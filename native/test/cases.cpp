#include "test/cases.h"

#include <algorithm>

namespace lb::test {
namespace {

void write_random(Weight& matrix, Random& random, Span rows, int columns, const lb_settings& settings, bool transposed,
                  const int32_t* order = nullptr) {
  const float spread = 3 / std::sqrt(float(columns));
  if (settings.layer_bits != 4) {
    return matrix.write({0, 0, LB_F32, rows.first, rows.count, columns, transposed},
                        random.weights(rows.count * columns, spread).data());
  }
  const int groups = columns / settings.packed_group;
  std::vector<uint32_t> words(size_t(rows.count * columns / 8));
  for (uint32_t& word : words) word = uint32_t(random.below(1 << 16)) << 16 | uint32_t(random.below(1 << 16));
  const std::vector<int32_t> wide_zeros = random.ints(rows.count * groups, 16);
  const std::vector<uint8_t> zeros(wide_zeros.begin(), wide_zeros.end());
  // Four bits, so that a scale times a code is exact in any 16-bit format.
  Values scales = random.values(rows.count * groups, spread / 32, spread / 16);
  for (float& scale : scales) scale = bit_cast<float>(bit_cast<uint32_t>(scale) & 0xfff00000u);
  matrix.write_codes(
      {rows.first, rows.count, words.data(), zeros.data(), scales.data(), size_t(columns / 8), size_t(groups), order});
}

}  // namespace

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
    if (sequence != 2) data.add_sample(greedy_sample(model.shape.vocab_size));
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
    backend->rope_and_cache(*qkv, 1, config.qk_norm ? query_norm.get() : nullptr,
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

Values Gemm::run(MakeBackend make, const Values& input) const {
  describe_case("%zu x %d x %d, format %d, epilogue %d, %d bits in groups of %d", input.size() / size_t(inputs),
                outputs, inputs, format, int(epilogue), bits, packed_group);
  SmallModel model;
  model.settings.weight_format = format;
  model.settings.cache_format = cache_format;
  model.shape.activation = activation;
  model.settings.threads = threads;
  model.settings.layer_bits = bits;
  model.settings.packed_group = packed_group;
  model.shape.intermediate_size = 128;
  const Config config = model.config();
  const auto backend = start(make, config);
  const int rows = epilogue == Epilogue::kGatedActivation ? 2 * outputs : outputs;
  Random random(1);
  const auto matrix = backend->make_matrix(rows, inputs, {epilogue, bits});
  // Whole runs change places, and each is reversed, so that exact inputs stay exact.
  std::vector<int32_t> order;
  for (int run : random.permutation(shuffled ? inputs / 32 : 0)) {
    for (int at = 31; at >= 0; --at) order.push_back(32 * run + at);
  }
  write_random(*matrix, random, {0, rows / 2}, inputs, config, false, shuffled ? order.data() : nullptr);
  write_random(*matrix, random, {rows / 2, rows - rows / 2}, inputs, config, true, shuffled ? order.data() : nullptr);
  const auto bias = make_vector(*backend, random.weights(rows, 1));
  const auto in = backend->make_activations(inputs), out = backend->make_activations(outputs);
  in->assign(input);
  backend->project(*out, *in, {matrix.get(), biased ? bias.get() : nullptr});
  return out->values();
}

Values exact_inputs(Random& random, int rows, int width) {
  Values values;
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < width; first += 32) {
      const int count = std::min(32, width - first), peak = random.below(count);
      const float scale = std::ldexp(random.below(2) ? 1.0f : -1.0f, -6 - random.below(4));
      for (int at = 0; at < count; ++at) values.push_back(scale * float(at == peak ? 127 : random.below(255) - 127));
    }
  }
  return values;
}

SmallModel with_moe(int count, int chosen, SmallModel model) {
  model.shape.expert_count = count;
  model.shape.experts_per_token = chosen;
  model.shape.hidden_size = model.shape.intermediate_size = 64;
  model.shape.expert_size = 96;
  model.sparse_layers[1] = true;
  return model;
}

Values run_moe(MakeBackend make, const SmallModel& model, int rows) {
  const Config config = model.config();
  const int count = config.expert_count, hidden = config.hidden_size, width = config.expert_size;
  describe_case("%d rows, %d of %d experts, %d bits", rows, config.experts_per_token, count, config.layer_bits);
  const auto backend = start(make, config);
  Random random(6);
  const auto router = backend->make_matrix(count, hidden, {});
  const auto up = backend->make_matrix(2 * width, hidden, {Epilogue::kGatedActivation, config.layer_bits, count});
  const auto down = backend->make_matrix(hidden, width, {Epilogue::kNone, config.layer_bits, count});
  // A logit is one input, plus a little of the last. Such a sum is exact in f32.
  Values scores(size_t(count * hidden)), inputs = exact_inputs(random, rows, hidden);
  for (int expert = 0; expert < count; ++expert) {
    scores[size_t(expert * hidden + expert % 31)] = 1;
    scores[size_t(expert * hidden + hidden - 1)] = float(expert) * 0x1p-10f;
    write_random(*up, random, {expert * 2 * width, 2 * width}, hidden, config, false);
    write_random(*down, random, {expert * hidden, hidden}, width, config, false);
  }
  router->write({0, 0, LB_F32, 0, count, hidden, false}, scores.data());
  const auto in = backend->make_activations(hidden), out = backend->make_activations(hidden);
  in->assign(inputs);
  backend->moe(*out, *in, {*router, *up, *down});
  return out->values();
}

lb_sample_request random_sample(Random& random, int vocab, StepData& lists) {
  const auto sometimes = [&](auto on, decltype(on) off) { return random.below(2) ? on : off; };
  lb_sample_request order = greedy_sample(random.below(std::min(vocab, 5) + 2) - 1);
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

#include "test/cases.h"

#include <algorithm>

namespace lb::test {
namespace {

void write_random(Weight& matrix, Random& random, Span rows, const MatrixSpec& spec, bool transposed,
                  const int32_t* order = nullptr) {
  const int columns = spec.columns;
  const float spread = 3 / std::sqrt(float(columns));
  if (spec.takes_floats()) {
    return matrix.write({0, LB_F32, rows.first, rows.count, columns, transposed},
                        random.weights(rows.count * columns, spread).data());
  }
  const int groups = spec.group_size ? ceil_div(columns, spec.group_size) : 1;
  const int stride = round_up(columns * code_bits(spec.format) / 8, 4);
  std::vector<uint8_t> codes(size_t(rows.count * stride));
  for (uint8_t& code : codes) {
    code = uint8_t(random.word());
    if (spec.format == LB_FP8) code = uint8_t((code & 0x80) | (64 + random.below(63)));  // its top eight octaves
  }
  const std::vector<int32_t> wide_zeros = random.ints(rows.count * groups, 16);
  const std::vector<uint8_t> zeros(wide_zeros.begin(), wide_zeros.end());
  // Few bits, so that a scale times a code is exact in any 16-bit format.
  Values scales = random.values(rows.count * groups, spread / 32, spread / 16);
  for (float& scale : scales) {
    const bool is_power_of_two = spec.format == LB_INT8 || (spec.format == LB_FP4 && spec.group_size == 32);
    scale = bit_cast<float>(bit_cast<uint32_t>(scale) & (is_power_of_two ? 0xff800000u : 0xfff00000u));
  }
  matrix.write_codes({rows.first, rows.count, codes.data(), spec.has_zeros ? zeros.data() : nullptr, scales.data(),
                      size_t(stride), size_t(groups), order, code_bits(spec.format) == 8 ? 0x1p-4f : 1});
}

}  // namespace

std::vector<SmallModel> model_variants() {
  SmallModel llama, qwen, gpt2, hybrid;
  qwen.qk_norm = qwen.qkv_bias = qwen.mlp_bias = true;
  qwen.tied_head = false;
  qwen.rope_scale = 1.1f;
  qwen.windows[0] = 9;
  qwen.weight_format = LB_F16;
  gpt2.layer_norm = true;
  gpt2.activation = LB_GELU_TANH;
  gpt2.gated = false;
  gpt2.qkv_bias = gpt2.attention_out_bias = gpt2.mlp_bias = true;
  gpt2.learned_positions = 64;
  gpt2.kv_head_count = 3;
  gpt2.weight_format = LB_F32;
  hybrid.second_head_size = 32;
  hybrid.windows[1] = 20;
  hybrid.rotary_dims = 12;
  hybrid.mrope = true;
  hybrid.embedding_scale = 3;
  hybrid.residual_scale = 0.6f;
  hybrid.logit_scale = 0.7f;
  hybrid.attention_scale = 0.11;
  return {llama, qwen, gpt2, hybrid};
}

StepData ragged_step(const SmallModel& model, int sequences) {
  Random random(9);
  StepData data = model.new_step();
  const std::vector<int32_t> tables = random.permutation(model.block_count);
  for (int sequence = 0; sequence < sequences; ++sequence) {
    const int length = sequence < 3 ? 30 : 1 + random.below(3);
    data.add_chunk(random.ints(length, model.vocab_size), &tables[2 * sequence], 16, 0, length, sequence == 0 ? 3 : 1)
        .long_rope = sequence % 2;
    for (int at = 0; at < 3 * length; ++at) data.positions.push_back(sequence == 1 ? random.below(60) : at / 3);
    if (sequence == 0) data.rope_theta_scales.back() = 5;
    if (sequence < 2) data.embed(7 * sequence, 4, random.values(4 * model.hidden_size, 1));
    if (sequence == 1) data.add_sample(greedy_sample(model.vocab_size), 11);
    if (sequence != 2) data.add_sample(greedy_sample(model.vocab_size));
  }
  return data;
}

SmallModel attention_model(int heads, int kv_heads, int head_size, int block_size, int window, int cache_format) {
  describe_case("%d/%d heads of %d, blocks of %d, window %d, cache format %d", heads, kv_heads, head_size, block_size,
                window, cache_format);
  SmallModel model;
  model.head_count = heads;
  model.kv_head_count = kv_heads;
  model.head_size = head_size;
  model.settings.block_size = block_size;
  model.cache_format = cache_format;
  model.windows[0] = model.windows[1] = window;
  return model;
}

Values run_attention(MakeBackend make, const SmallModel& model, const std::vector<int>& lengths, int longest_chunk,
                     const std::function<void(float&, int, int)>& change) {
  const Config config = model.config();
  const auto backend = start(make, config);
  const int width = config.cache_groups[0].qkv_width(), out_width = config.cache_groups[0].query_width();
  const CacheLayer cache{0, 1};
  const auto qkv = backend->make_activations(width), out = backend->make_activations(out_width);
  Random random(5), cuts{unsigned(longest_chunk)};
  const auto query_norm = make_vector(*backend, random.values(model.head_size, 1, 2));
  const auto key_norm = make_vector(*backend, random.values(model.head_size, 1, 1));
  const int blocks_each = ceil_div(*std::max_element(lengths.begin(), lengths.end()), config.block_size);
  const int slots = blocks_each * int(lengths.size()) * config.block_size;
  const std::vector<int32_t> tables = random.permutation(slots / config.block_size), tokens(size_t(slots), 0);
  Step step;
  const auto store = [&](const StepData& data, const Values& rows) {
    step.read(data.view(), config, {model.hidden_size}, 0);
    backend->begin_step(step);
    qkv->assign(rows);
    backend->rope_and_cache({qkv.get(), cache, model.learned_positions ? LB_NONE : 0,
                             model.qk_norm ? query_norm.get() : nullptr, model.qk_norm ? key_norm.get() : nullptr,
                             1e-5f});
  };
  StepData poison;
  poison.add_chunk(tokens, tables.data(), config.block_size, 0, slots);
  store(poison, Values(size_t(slots * width), NAN));

  const StepData empty_step = model.new_step();
  std::vector<Values> inputs, outputs(lengths.size());
  for (int length : lengths) inputs.push_back(random.weights(length * width, 3));
  for (Values& input : inputs) {
    for (int at = 0; change && at < int(input.size()); ++at) change(input[at], at / width, at % width);
  }
  for (std::vector<int> done(lengths.size()); done != lengths;) {
    StepData data = empty_step;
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
    backend->attention({out.get(), qkv.get(), cache, 1 / std::sqrt(double(model.head_size))});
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
  const bool gated = epilogue == Epilogue::kGatedActivation;
  const int rows = gated ? 2 * outputs : outputs;
  MatrixSpec spec{rows, inputs, quantized_format == LB_NONE ? format : quantized_format, gated, group_size};
  spec.has_zeros = spec.format == LB_INT4 && !symmetric;
  spec.fp8_inputs = fp8_inputs;
  describe_case("%zu x %d x %d, format %d in %d, epilogue %d, groups of %d", input.size() / size_t(inputs), outputs,
                inputs, spec.format, format, int(epilogue), group_size);
  SmallModel model;
  model.settings.dtype = format;
  model.settings.threads = threads;
  model.cache_format = cache_format;
  const Config config = model.config();
  const auto backend = start(make, config);
  Random random(1);
  const auto matrix = backend->make_matrix(spec);
  // Whole runs change places, and each is reversed, so that exact inputs stay exact.
  std::vector<int32_t> order;
  for (int run : random.permutation(shuffled ? inputs / 32 : 0)) {
    for (int at = 31; at >= 0; --at) order.push_back(32 * run + at);
  }
  write_random(*matrix, random, {0, rows / 2}, spec, false, shuffled ? order.data() : nullptr);
  write_random(*matrix, random, {rows / 2, rows - rows / 2}, spec, true, shuffled ? order.data() : nullptr);
  const auto bias = make_vector(*backend, random.weights(rows, 1));
  const auto in = backend->make_activations(inputs), out = backend->make_activations(outputs);
  in->assign(input);
  backend->linear({out.get(), in.get(), matrix.get(), biased ? bias.get() : nullptr,
                   epilogue == Epilogue::kNone ? LB_IDENTITY : activation});
  return out->values();
}

Values exact_inputs(Random& random, int rows, int width) {
  Values values;
  for (int row = 0; row < rows; ++row) {
    for (int first = 0; first < width; first += 32) {
      const int count = std::min(32, width - first), peak = random.below(std::min(16, count));
      const float scale = std::ldexp(random.below(2) ? 1.0f : -1.0f, -6 - random.below(4));
      for (int at = 0; at < count; ++at)
        values.push_back(scale * float(at % 16 == peak ? 127 : random.below(255) - 127));
    }
  }
  return values;
}

SmallModel with_moe(int count, int chosen, SmallModel model) {
  model.expert_count = count;
  model.top_k = chosen;
  model.hidden_size = model.intermediate_size = 64;
  model.expert_size = 96;
  return model;
}

Values run_moe(MakeBackend make, const SmallModel& model, int rows) {
  const Config config = model.config();
  const int count = model.expert_count, hidden = model.hidden_size, width = model.expert_size;
  const int format = model.quantized_format == LB_NONE ? model.weight_format : model.quantized_format;
  describe_case("%d rows, %d of %d experts, format %d", rows, model.top_k, count, format);
  const auto backend = start(make, config);
  Random random(6);
  MatrixSpec up_spec{2 * width, hidden, format, true, model.group_size, count};
  MatrixSpec down_spec{hidden, width, format, false, model.group_size, count};
  up_spec.has_zeros = down_spec.has_zeros = format == LB_INT4;
  const auto router = backend->make_matrix({count, hidden, model.weight_format});
  const auto up = backend->make_matrix(up_spec), down = backend->make_matrix(down_spec);
  // A logit is one input, plus a little of the last. Such a sum is exact in f32.
  Values scores(size_t(count * hidden)), inputs = exact_inputs(random, rows, hidden);
  for (int expert = 0; expert < count; ++expert) {
    scores[size_t(expert * hidden + expert % 31)] = 1;
    scores[size_t(expert * hidden + hidden - 1)] = float(expert) * 0x1p-10f;
    write_random(*up, random, {expert * 2 * width, 2 * width}, up_spec, false);
    write_random(*down, random, {expert * hidden, hidden}, down_spec, false);
  }
  router->write({0, LB_F32, 0, count, hidden, false}, scores.data());
  const auto in = backend->make_activations(hidden), out = backend->make_activations(hidden);
  in->assign(inputs);
  const MoeOp op{out.get(),  in.get(), router.get(), up.get(),
                 down.get(), LB_SILU,  model.top_k,  model.renormalize_experts};
  backend->reserve_workspace(op);
  backend->moe(op);
  return out->values();
}

lb_sample_request random_sample(Random& random, int vocab, StepData& lists) {
  const auto sometimes = [&](auto on, decltype(on) off) { return random.below(2) ? on : off; };
  lb_sample_request request = greedy_sample(random.below(std::min(vocab, 5) + 2) - 1);
  request.history_length = sometimes(random.below(200), 0);
  for (int token : random.ints(request.history_length, vocab)) lists.histories.push_back(token);
  request.bias_count = random.below(5);
  for (int token : random.ints(request.bias_count, vocab)) lists.biases.push_back({token, sometimes(4.0f, -INFINITY)});
  request.prompt_length = random.below(100);
  request.repetition_penalty = sometimes(1.7f, 1);
  request.frequency_penalty = sometimes(0.6f, 0);
  request.presence_penalty = sometimes(-0.8f, 0);
  request.temperature = random.below(4) ? 0.2f + 2 * random.unit() : 0;
  request.min_p = sometimes(0.3f * random.unit(), 0);
  request.top_k = sometimes(random.below(40), 0);
  request.top_p = sometimes(random.unit(), 1);
  request.uniform = random.unit();
  request.scores_beam = request.temperature == 0 && request.logprobs != LB_NONE && random.below(2);
  if (!request.scores_beam && random.below(8) == 0) request.forced_token = random.below(vocab);
  if (random.below(3) == 0) {
    request.bitmask = lists.bitmask_count++;
    for (int word = 0; word < ceil_div(vocab, 32); ++word) lists.bitmasks.push_back(random.word());
  }
  return request;
}

}  // namespace lb::test

#include <algorithm>

#include "test/support.h"

using namespace lb;
using namespace lb::test;

namespace {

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

// Runs sequences of these lengths side by side in shuffled blocks, in chunks of up to `longest_chunk`, and gives all
// of their outputs in order. Every slot first holds NaN, as a block freed by a failed sequence might.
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
  for (int length : lengths) inputs.push_back(random.values(length * width, 3));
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

}  // namespace

TEST(attention_agrees_with_the_reference) {
  struct Case {
    int heads, kv_heads, head_size, block_size, window, length;
  };
  for (const Case& each : {Case{3, 1, 64, 16, LB_NONE, 530}, Case{2, 2, 128, 32, LB_NONE, 270},
                           Case{7, 1, 16, 48, 40, 530}, Case{4, 2, 80, 64, 1, 70}, Case{2, 1, 32, 16, 270, 600},
                           Case{1, 1, 256, 16, LB_NONE, 40}, Case{50, 1, 48, 16, 17, 20}}) {
    for (int format : {LB_F32, LB_F16}) {
      SmallModel model =
          attention_model(each.heads, each.kv_heads, each.head_size, each.block_size, each.window, format);
      // In f16, a last-bit difference from rope or a norm can round a key the other way, so those are left out.
      model.shape.learned_positions = format == LB_F16 ? 4096 : 0;
      model.shape.qk_norm = format == LB_F32 && each.kv_heads == 2;
      const std::vector<int> lengths{each.length, 1, 33};
      const Values expected = run_attention(reference::make_backend, model, lengths, 1000);
      CHECK(close(run_attention(lb::make_backend, model, lengths, 90), expected, 1e-4f));
    }
  }
}

TEST(attention_ignores_chunking_and_threads) {
  for (int window : {int{LB_NONE}, 300}) {
    SmallModel model = attention_model(3, 1, 32, 16, window, LB_F16);
    const std::vector<int> lengths{790};
    model.settings.threads = 1;
    const Values whole = run_attention(lb::make_backend, model, lengths, 100000);
    for (int longest_chunk : {1, 4, 200}) {
      model.settings.threads = longest_chunk == 4 ? 3 : 2;
      CHECK(same_bits(run_attention(lb::make_backend, model, lengths, longest_chunk), whole));
    }
  }
}

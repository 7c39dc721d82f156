#include "cuda/attention_plan.h"
#include "test/cuda/support.h"

using namespace lb;
using namespace lb::test;

namespace {

struct Heads {
  int count, kv_count, size;
};

// Without rope, so that both back ends attend over the very same keys.
SmallModel model_of(int format, Heads heads, int block_size, int window) {
  SmallModel model =
      on_gpu(format, attention_model(heads.count, heads.kv_count, heads.size, block_size, window, format));
  model.learned_positions = model.settings.max_step_tokens = 8192;
  model.block_count = 8192 / block_size;
  return model;
}

// The softmax's weights are rounded, and so is their sum with values of up to 3.
float tolerance(int format) { return 4 * rounding(format); }

// Chunks of one sequence, as their end and their length. The first ends last.
using Chunks = std::vector<std::pair<int, int>>;

Values run_chunks(MakeBackend make, const SmallModel& model, const Chunks& chunks) {
  Random random(3);
  const int context = chunks[0].first;
  const std::vector<int32_t> table = random.permutation(model.block_count), tokens(size_t(context), 0);
  StepData prompt, step = model.new_step();
  prompt.add_chunk(tokens, table.data(), model.settings.block_size, 0, context);
  for (const auto& [end, length] : chunks)
    step.add_chunk(tokens, table.data(), model.settings.block_size, end - length, length);

  InStep in(make, model, prompt);
  const CacheGroup& group = in.config.cache_groups[0];
  const int width = group.qkv_width();
  const auto qkv = in.rows(random.weights(context * width, 3), width);
  const auto out = in.backend->make_activations(group.query_width());
  const auto sinks = make_vector(*in.backend, random.weights(group.head_count, 2, 7));
  in.backend->rope_and_cache({qkv.get(), {0, 1}});
  in.begin(step);
  qkv->assign(random.weights(int(step.tokens.size()) * width, 3));
  in.backend->attention(
      {out.get(), qkv.get(), {0, 1}, 0.9 / std::sqrt(group.head_size), 0, model.sinks ? sinks.get() : nullptr});
  return out->values();
}

std::vector<cuda::DeviceChunk> on_device(const Chunks& chunks) {
  std::vector<cuda::DeviceChunk> listed;
  for (const auto& [end, length] : chunks) {
    const int first_row = listed.empty() ? 0 : listed.back().first_row + listed.back().length;
    listed.push_back({nullptr, 0, first_row, end - length, length, LB_NONE});
  }
  return listed;
}

}  // namespace

TEST(attention_agrees_on_ragged_steps) {
  struct Case {
    Heads heads;
    int block_size, window, length;
  };
  for (const Case& each :
       {Case{{3, 1, 64}, 16, LB_NONE, 200}, Case{{2, 2, 128}, 32, LB_NONE, 140}, Case{{7, 1, 16}, 48, 40, 150},
        Case{{8, 2, 80}, 32, 1, 50}, Case{{8, 1, 32}, 16, 70, 140}, Case{{2, 1, 256}, 48, LB_NONE, 100},
        Case{{19, 1, 48}, 16, 17, 40}, Case{{1, 1, 144}, 16, 33, 70}}) {
    for (int format : kFormats) {
      const SmallModel model = model_of(format, each.heads, each.block_size, each.window);
      const std::vector<int> lengths{each.length, 1, 33};
      CHECK(close(run_attention(lb::make_backend, model, lengths, 90),
                  run_attention(reference::make_backend, model, lengths, 1000), tolerance(format)));
    }
  }
}

TEST(attention_agrees_on_prompts_that_end_at_tile_edges) {
  for (int head_size : {64, 128, 256}) {
    const int format = kFormats[head_size == 128];
    const SmallModel model = model_of(format, {1, 1, head_size}, 16, LB_NONE);
    const std::vector<int> lengths{2, 16, 17, 31, 32, 33, 64, 65, 127, 128, 129};
    CHECK(agrees(tolerance(format), [&](MakeBackend make) { return run_attention(make, model, lengths, 1 << 30); }));
  }
}

TEST(attention_agrees_when_decodes_and_short_chunks_share_steps) {
  for (int format : kFormats) {
    const SmallModel model = model_of(format, {8, 2, 64}, 16, format == LB_F16 ? 9 : LB_NONE);
    CHECK(agrees(tolerance(format), [&](MakeBackend make) { return run_attention(make, model, {36, 20, 5}, 3); }));
  }
}

TEST(attention_agrees_on_split_decodes) {
  struct Case {
    Heads heads;
    int block_size, window;
    std::vector<int> lengths;
  };
  for (const Case& each :
       {Case{{4, 1, 128}, 16, LB_NONE, {1100}}, Case{{3, 1, 64}, 48, LB_NONE, {257, 256, 129, 128, 65, 64, 17, 16, 1}},
        Case{{14, 2, 32}, 32, 300, {700, 301, 300}}, Case{{33, 1, 16}, 16, LB_NONE, {400, 130}},
        Case{{1, 1, 256}, 16, LB_NONE, {300, 33, 32}}, Case{{8, 1, 96}, 16, 20, {900}},
        Case{{1, 1, 16}, 16, LB_NONE, {8192, 5000}}}) {
    for (int format : kFormats) {
      const SmallModel model = model_of(format, each.heads, each.block_size, each.window);
      Chunks chunks;
      for (int length : each.lengths) chunks.push_back({length, 1});
      CHECK(agrees(tolerance(format), [&](MakeBackend make) { return run_chunks(make, model, chunks); }));
    }
  }
}

TEST(attention_agrees_on_short_chunks_that_are_split) {
  struct Case {
    Heads heads;
    int window;
    bool sinks;
    Chunks chunks;
  };
  int turn = 0;
  // Drafts in decode tiles, turns in prefill tiles, and both in one step. Only a GPU's wave has room for a wide head's
  // splits, unless the shim is told to have more multiprocessors.
  const Setting processors("LLMBENCH_SHIM_SMS", 16);
  for (const Case& each :
       {Case{{4, 1, 128}, LB_NONE, false, {{1100, 9}, {390, 5}}},
        Case{{6, 2, 16}, LB_NONE, true, {{1700, 45}, {600, 7}, {1000, 1}}},
        Case{{1, 1, 48}, 1030, false, {{1500, 70}, {1300, 20}}}, Case{{17, 1, 320}, LB_NONE, true, {{1030, 2}}}}) {
    const int format = kFormats[turn++ % 2];
    SmallModel model = model_of(format, each.heads, 16, each.window);
    model.sinks = each.sinks;
    model.settings.max_step_tokens = 1700;
    model.block_count = 107;
    CHECK(agrees(tolerance(format), [&](MakeBackend make) { return run_chunks(make, model, each.chunks); }));
  }
}

// Llama-3.1-8B's heads, on 132 multiprocessors.
TEST(attention_plans_fill_a_large_gpu) {
  const Config config = model_of(LB_BF16, {32, 8, 128}, 32, LB_NONE).config();
  cuda::AttentionPlan plan(config, 0, {128, 264, 396});
  plan.build(on_device({{32832, 64}}), 0);
  CHECK(plan.prefills.size() == 32 && plan.decodes.empty());  // a wave has room for 33
  plan.build(on_device({{32768, 4}}), 0);
  CHECK(plan.prefills.empty() && plan.decodes.size() == 64);
  for (int prompt : {512, 8192}) {
    plan.build(on_device({{prompt, prompt}}), 0);
    CHECK(plan.merges.empty());
  }
}

TEST(attention_plans_keep_to_their_bounds_for_every_gqa_ratio) {
  Random random(1);
  for (int round = 0; round < 600; ++round) {
    const int ratio = 1 + round % 20, kv_heads = 1 << random.below(4);
    const Config config = model_of(LB_BF16, {ratio * kv_heads, kv_heads, 128}, 32, LB_NONE).config();
    cuda::AttentionPlan plan(config, 0, {128, 264, 396});
    Chunks chunks(size_t(1 + random.below(1 << random.below(8))));
    describe_case("%zu chunks, GQA ratio %d, %d KV heads", chunks.size(), ratio, kv_heads);
    for (auto& [end, length] : chunks) {
      length = 1 + random.below(1 << random.below(7));
      end = length + random.below(1 << (9 + random.below(8)));
    }
    plan.build(on_device(chunks), 0);
    CHECK(plan.prefills.size() + plan.decodes.size() + plan.merges.size() <= plan.max_tasks());
    for (const cuda::AttentionTask& merge : plan.merges)
      CHECK(size_t(merge.first_partial + merge.query_count * merge.split_count) <= plan.max_partials());

    // A CUDA graph's lists have fixed lengths, which must cut off no task.
    int rows = 0, decoded = 0, merged = 0, split = 0;
    for (const auto& chunk : chunks) rows += chunk.second;
    plan.build(on_device(chunks), rows);
    for (const cuda::AttentionTask& task : plan.decodes) {
      if (task.split + 1 == task.split_count) decoded += task.query_count;
      if (task.split == 1) split += task.query_count;
    }
    for (const cuda::AttentionTask& merge : plan.merges) merged += merge.query_count;
    CHECK(plan.prefills.empty() && decoded == ratio * rows && merged == split);
  }
}

TEST(rope_and_head_norms_agree) {
  struct Case {
    Heads heads;
    int rotary_dims;
  };
  for (const Case& each : {Case{{3, 1, 16}, 16}, Case{{4, 2, 48}, 48}, Case{{7, 1, 80}, 80}, Case{{18, 3, 128}, 128},
                           Case{{2, 2, 256}, 256}, Case{{4, 2, 512}, 512},
                           // Partial rotary, with pairs that end inside a thread's dimensions and on their edge.
                           Case{{3, 1, 16}, 2}, Case{{7, 1, 80}, 20}, Case{{18, 3, 128}, 96}, Case{{9, 1, 256}, 254}}) {
    for (int format : kFormats) {
      for (bool plain : {true, false}) {
        SmallModel model = model_of(format, each.heads, 48, LB_NONE);
        model.learned_positions = 0;
        model.rotary_dims = each.rotary_dims;
        model.rope_scale = plain ? 1 : 1.2f;
        model.mrope = !plain;
        const std::vector<int32_t> table = Random(1).permutation(model.block_count), tokens(8000);
        StepData data;
        data.add_chunk(tokens, table.data(), 48, 0, 3);
        data.add_chunk(tokens, table.data(), 48, 46, 4, 2.5f);
        data.add_chunk(tokens, table.data(), 48, 7999, 1).long_rope = true;
        if (model.mrope) data.positions = Random(7).ints(3 * 8, 500);
        CHECK(agrees(1.5f * rounding(format), [&](MakeBackend make) {
          const InStep in(make, model, data);
          Random random(2);
          const int width = in.config.cache_groups[0].qkv_width();
          const auto qkv = in.rows(random.weights(8 * width, 3), width);
          const auto query_norm = make_vector(*in.backend, random.weights(each.heads.size, 1, 2));
          const auto key_norm = make_vector(*in.backend, random.weights(each.heads.size, 1, 1));
          in.backend->rope_and_cache(
              {qkv.get(), {0, 0}, 0, plain ? nullptr : query_norm.get(), plain ? nullptr : key_norm.get(), 1e-5f});
          return qkv->values();
        }));
      }
    }
  }
}

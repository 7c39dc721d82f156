#include <functional>

#include "test/support.h"

using namespace lb;
using namespace lb::test;

namespace {

using Engine = std::unique_ptr<lb_engine, void (*)(lb_engine*)>;

int32_t create(const SmallModel& model, lb_engine** engine) {
  const ModelData data(model);
  const lb_model view = data.view();
  return lb_create(&model.settings, &view, engine);
}

Engine make_engine(bool with_weights) {
  const SmallModel model;
  lb_engine* engine = nullptr;
  CHECK(create(model, &engine) == LB_OK);
  for (const auto& [slab, values] : ModelData(model).random_weights()) {
    if (with_weights) CHECK(lb_write_weight(engine, &slab, values.data()) == LB_OK);
  }
  CHECK(lb_allocate_cache(engine, model.block_count, 0) == LB_OK);
  return {engine, lb_destroy};
}

StepData good_step() {
  StepData data;
  const int32_t table[] = {3, 1};
  data.add_chunk(Random(1).ints(20, 101), table, 16, 0, 20);
  data.add_sample(greedy_sample());
  data.biases = {{4, 1}};
  data.histories = data.tokens;
  data.samples[0].bias_count = 1;
  data.samples[0].history_length = 20;
  return data;
}

int32_t submit(const Engine& engine, const StepData& data, int32_t* heartbeat = nullptr) {
  const lb_step step = data.view();
  return lb_submit(engine.get(), &step, heartbeat);
}

bool refused(int32_t status, const char* words) {
  describe_case("expected '%s', got '%s'", words, lb_last_error());
  return status == LB_BAD_ARGUMENT && std::strstr(lb_last_error(), words);
}

}  // namespace

TEST(a_bad_shape_is_refused) {
  const std::pair<const char*, std::function<void(SmallModel&)>> faults[] = {
      {"divide", [](SmallModel& model) { model.kv_head_count = 2; }},
      {"head size", [](SmallModel& model) { model.head_size = 24; }},
      {"vocabulary", [](SmallModel& model) { model.vocab_size = -1; }},
      {"threads", [](SmallModel& model) { model.settings.threads = 0; }},
      {"block size", [](SmallModel& model) { model.settings.block_size = 8; }},
      {"format", [](SmallModel& model) { model.weight_format = 9; }},
      {"f16 or f32", [](SmallModel& model) { model.cache_format = LB_BF16; }},
      {"window", [](SmallModel& model) { model.windows[1] = 0; }}};
  for (const auto& [words, spoil] : faults) {
    SmallModel model;
    spoil(model);
    lb_engine* engine = nullptr;
    CHECK(refused(create(model, &engine), words) && !engine);
  }
}

TEST(a_graph_whose_operands_do_not_fit_is_refused) {
  // The ops begin: embed, norm, linear, rope_and_cache, attention.
  const std::pair<const char*, std::function<void(ModelData&)>> faults[] = {
      {"op 1: unknown op", [](ModelData& model) { model.ops[1].kind = 99; }},
      {"embed first", [](ModelData& model) { model.ops[0] = model.ops[1]; }},
      {"no such weight", [](ModelData& model) { model.ops[2].params.linear.weight = 999; }},
      {"kind of matrix", [](ModelData& model) { model.ops[2].params.linear.weight = model.ops[1].params.norm.weight; }},
      {"no such buffer", [](ModelData& model) { model.ops[2].params.linear.out = 999; }},
      {"before it is written", [](ModelData& model) { model.ops[2].params.linear.in = 9; }},
      {"also its input", [](ModelData& model) { model.ops[2].params.linear.out = model.ops[2].params.linear.in; }},
      {"wrong width", [](ModelData& model) { ++model.buffers[2].width; }},
      {"activation", [](ModelData& model) { model.ops[2].params.linear.activation = 9; }},
      {"no such group", [](ModelData& model) { model.ops[3].params.rope_and_cache.layer = 2; }},
      {"a rope", [](ModelData& model) { model.ops[3].params.rope_and_cache.rope = 1; }},
      {"scale", [](ModelData& model) { model.ops[4].params.attention.scale = NAN; }},
      {"several ranks", [](ModelData& model) { model.ops[3].kind = LB_OP_ALL_REDUCE; }},
      {"outside its weight", [](ModelData& model) { ++model.weights[0].shard_columns.first; }}};
  const SmallModel small;
  for (const auto& [words, spoil] : faults) {
    ModelData model(small);
    spoil(model);
    const lb_model view = model.view();
    lb_engine* engine = nullptr;
    CHECK(refused(lb_create(&small.settings, &view, &engine), words) && !engine);
  }
}

TEST(a_cache_beyond_the_address_space_is_an_error) {
  SmallModel model;
  model.settings.block_size = 1 << 20;
  lb_engine* engine = nullptr;
  CHECK(create(model, &engine) == LB_OK);
  const Engine owner(engine, lb_destroy);
  CHECK(lb_allocate_cache(engine, 1 << 30, 0) == LB_OUT_OF_MEMORY);
  CHECK(refused(submit(owner, good_step()), "before the cache was allocated"));
}

TEST(weights_must_be_written_once_and_whole) {
  const Engine engine = make_engine(false);
  const Values values(101 * 42);
  const auto write = [&](lb_slab slab) { return lb_write_weight(engine.get(), &slab, values.data()); };
  CHECK(refused(write({999, LB_F32, 0, 1, 42, false}), "no such weight"));
  CHECK(refused(write({0, LB_F32, 100, 2, 42, false}), "whole rows"));
  CHECK(refused(write({0, LB_F32, 0, 1, 41, false}), "whole rows"));
  CHECK(write({0, LB_F32, 0, 101, 42, false}) == LB_OK);
  CHECK(refused(write({0, LB_F32, 0, 1, 42, false}), "twice"));
  CHECK(refused(submit(engine, good_step()), "before all weights"));
}

TEST(a_bad_step_is_refused_and_the_engine_goes_on) {
  const std::pair<const char*, std::function<void(StepData&)>> faults[] = {
      {"needs a chunk", [](StepData& step) { step.chunks.clear(); }},
      {"empty", [](StepData& step) { step.chunks[0].length = 0; }},
      {"last position", [](StepData& step) { step.chunks[0].start = INT32_MAX; }},
      {"carries", [](StepData& step) { step.chunks[0].carried_sample = 0; }},
      {"embeddings", [](StepData& step) { step.embedded_rows = {20}; }},
      {"rope scale", [](StepData& step) { step.rope_theta_scales[3] = 0; }},
      {"a token is outside", [](StepData& step) { step.tokens[19] = 101; }},
      {"a token is outside", [](StepData& step) { step.tokens[0] = -1; }},
      {"a block is outside", [](StepData& step) { step.block_tables[1] = 160; }},
      {"block copy",
       [](StepData& step) {
         step.copies = {{0, 160}};
       }},
      {"follow", [](StepData& step) { step.samples[0].row = 20; }},
      {"no such bitmask", [](StepData& step) { step.samples[0].bitmask = 0; }},
      {"forced token", [](StepData& step) { step.samples[0].forced_token = 101; }},
      {"position is negative", [](StepData& step) { step.positions.assign(60, -1); }},
      {"a block is outside", [](StepData& step) { step.block_tables[0] = LB_NONE; }},
      {"biased token", [](StepData& step) { step.biases[0].token = 101; }},
      {"past token", [](StepData& step) { step.histories[7] = 101; }},
      {"out of range", [](StepData& step) { step.samples[0].temperature = NAN; }},
      {"log-probabilities", [](StepData& step) { step.samples[0].logprobs = 102; }}};
  const Engine engine = make_engine(true);
  for (const auto& [words, spoil] : faults) {
    StepData step = good_step();
    spoil(step);
    CHECK(refused(submit(engine, step), words));
  }
  int32_t heartbeat = 0;
  CHECK(submit(engine, good_step(), &heartbeat) == LB_OK && heartbeat == 2);
}

TEST(a_step_can_wait_for_its_bitmasks_while_the_one_before_it_is_collected) {
  const Engine engine = make_engine(true);
  const uint32_t allowed[4] = {1 << 4, 0, 0, 1 << 3};
  CHECK(refused(lb_sample(engine.get(), allowed), "no step"));
  CHECK(submit(engine, good_step()) == LB_OK);
  {
    // Its lists are gone by the time that it samples.
    StepData data = good_step();
    data.biases = {{5, 2000}, {99, 1000}};
    data.samples[0].bias_count = 2;
    data.samples[0].bitmask = data.bitmask_count++;
    lb_step step = data.view();
    step.bitmasks = nullptr;
    CHECK(lb_submit(engine.get(), &step, nullptr) == LB_OK);
    data.biases[1].value = -1000;
  }
  lb_token_value result{};
  double busy_ms = 0;
  CHECK(lb_collect(engine.get(), &result, 1, &busy_ms) == LB_OK);
  CHECK(refused(lb_collect(engine.get(), &result, 1, &busy_ms), "no step"));
  CHECK(refused(submit(engine, good_step()), "waiting for its bitmasks"));
  CHECK(lb_sample(engine.get(), allowed) == LB_OK);
  CHECK(lb_collect(engine.get(), &result, 1, &busy_ms) == LB_OK && result.token == 99);
}

TEST(steps_are_collected_oldest_first) {
  const Engine engine = make_engine(true);
  lb_token_value result{};
  double busy_ms = 0;
  CHECK(refused(lb_collect(engine.get(), &result, 1, &busy_ms), "no step"));
  for (int token : {11, 22}) {
    StepData step = good_step();
    step.biases[0] = {token, 1000};
    CHECK(submit(engine, step) == LB_OK);
  }
  CHECK(refused(submit(engine, good_step()), "uncollected"));
  CHECK(refused(lb_collect(engine.get(), &result, 0, &busy_ms), "do not fit"));
  for (int token : {11, 22}) CHECK(lb_collect(engine.get(), &result, 1, &busy_ms) == LB_OK && result.token == token);
}

#include "reference/runner.h"

#include "test/cases.h"

using namespace lb;
using namespace lb::test;
using reference::Runner;

namespace {

const std::vector<int32_t> kTokens = Random(8).ints(40, 101), kTable{5, 0, 9};

}  // namespace

TEST(a_ragged_step_agrees_with_the_reference) {
  for (SmallModel model : model_variants()) {
    const StepData data = ragged_step(model, 80);  // more samples than one batch of logits holds
    const Values expected = Runner(reference::make_backend, model).run(data);
    CHECK(close(Runner(lb::make_backend, model).run(data), expected, 3e-3f));
    model.weight_format = LB_F32;  // the same weights, in GEMMs that round nothing
    CHECK(close(Runner(lb::make_backend, model).run(data), expected, 1e-4f));
  }
}

TEST(a_step_without_samples_still_fills_the_cache) {
  Runner whole(lb::make_backend, SmallModel()), split(lb::make_backend, SmallModel());
  StepData first;
  first.add_chunk(kTokens, kTable.data(), 16, 0, 39);
  CHECK(split.run(first).empty());
  CHECK(same_bits(split.run(split.chunk(kTokens, kTable, 39)), whole.run(whole.chunk(kTokens, kTable, 0))));
}

TEST(a_chunk_reads_blocks_that_an_earlier_one_of_its_step_writes) {
  Runner runner(lb::make_backend, SmallModel());
  StepData data;
  data.add_chunk(kTokens, kTable.data(), 16, 0, 32);
  data.add_chunk(kTokens, kTable.data(), 16, 32, 8);
  data.add_sample(greedy_sample(101));
  const Values shared = runner.run(data);
  CHECK(same_bits(shared, runner.run(runner.chunk(kTokens, {1, 2, 3}, 0))));
}

TEST(a_copied_block_continues_like_its_source) {
  Runner runner(lb::make_backend, SmallModel());
  const Values expected = runner.run(runner.chunk(kTokens, kTable, 0));
  CHECK(!same_bits(runner.run(runner.chunk(kTokens, {5, 0, 7}, 39)), expected));
  StepData fork = runner.chunk(kTokens, {5, 0, 8}, 39);
  fork.copies.push_back({9, 8});
  CHECK(same_bits(runner.run(fork), expected));
}

TEST(a_carried_sample_stands_in_for_the_last_token) {
  Runner runner(lb::make_backend, SmallModel());
  runner.run(runner.chunk(kTokens, kTable, 0));
  std::vector<int32_t> right = kTokens, wrong = kTokens;
  right.push_back(runner.chosen[0]);
  wrong.push_back((runner.chosen[0] + 1) % 101);
  StepData carried = runner.chunk(wrong, kTable, 40);
  carried.chunks[0].carried_sample = 0;
  const Values actual = runner.run(carried);
  CHECK(same_bits(actual, runner.run(runner.chunk(right, kTable, 40))));
  CHECK(!same_bits(actual, runner.run(runner.chunk(wrong, kTable, 40))));
}

TEST(a_rope_theta_scale_equals_a_larger_base) {
  SmallModel model;
  model.weight_format = LB_F32;
  Runner runner(lb::make_backend, model);
  StepData scaled = runner.chunk(kTokens, kTable, 0);
  const Values plain = runner.run(scaled);
  scaled.rope_theta_scales.assign(scaled.tokens.size(), 100);
  CHECK(!same_bits(runner.run(scaled), plain));
  model.rope_base *= 100;
  CHECK(close(runner.run(scaled), Runner(lb::make_backend, model).run(runner.chunk(kTokens, kTable, 0)), 1e-4f));
}

TEST(long_rope_takes_the_long_frequencies) {
  SmallModel model;
  Runner runner(lb::make_backend, model);
  StepData data = runner.chunk(kTokens, kTable, 0);
  const Values short_rope = runner.run(data);
  data.chunks[0].long_rope = true;
  const Values long_rope = runner.run(data);
  CHECK(!same_bits(long_rope, short_rope));
  model.rope_base = model.long_rope_base;
  CHECK(same_bits(long_rope, Runner(lb::make_backend, model).run(runner.chunk(kTokens, kTable, 0))));
}

TEST(each_pair_of_an_mrope_follows_its_own_axis) {
  SmallModel model;
  model.mrope = true;
  Runner runner(lb::make_backend, model), plain(lb::make_backend, SmallModel());
  StepData data = runner.chunk(kTokens, kTable, 0);
  const Values in_order = runner.run(data);
  CHECK(same_bits(in_order, plain.run(data)));
  for (int row = 0; row < 40; ++row) data.positions.insert(data.positions.end(), {row, row / 8, row % 8});
  CHECK(!same_bits(runner.run(data), in_order));
  CHECK(same_bits(plain.run(data), in_order));
}

TEST(a_sample_inside_a_chunk_equals_one_at_the_end_of_a_shorter_chunk) {
  Runner runner(lb::make_backend, SmallModel());
  StepData data;
  data.add_chunk(kTokens, kTable.data(), 16, 0, 40);
  data.add_sample(greedy_sample(101), 15);
  CHECK(same_bits(runner.run(data), runner.run(runner.chunk({kTokens.begin(), kTokens.end() - 15}, kTable, 0))));
}

TEST(a_windowed_group_does_without_the_blocks_that_have_left_its_window) {
  SmallModel model;
  model.windows[1] = 7;
  Runner runner(lb::make_backend, model);
  const Values whole = runner.run(runner.chunk(kTokens, kTable, 0));
  const StepData last = runner.chunk(kTokens, kTable, 39);
  CHECK(last.block_tables == std::vector<int32_t>{5, 0, 9, LB_NONE, LB_NONE, 9 + model.block_count});
  CHECK(same_bits(runner.run(last), whole));
}

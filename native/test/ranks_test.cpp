// Tensor parallelism, on whichever back end this is linked with.
#include "graph/ranks.h"

#include <cstdio>

#include "reference/runner.h"
#include "test/cases.h"
#include "test/layer_variants.h"

using namespace lb;
using namespace lb::test;

namespace {

// A machine may have too few GPUs.
bool has_ranks(int count) {
  double bytes = 0;
  if (lb_free_memory(1, &bytes) != LB_OK || lb_free_memory(count, &bytes) == LB_OK) return true;
  std::printf("SKIPPED a case that needs %d GPUs\n", count);
  return false;
}

SmallModel shared_by(int ranks, SmallModel model) {
  model.head_count = 4;
  model.kv_head_count = model.gated ? 2 : 4;
  model.vocab_size = 23;
  model.settings.dtype = model.weight_format = model.cache_format = LB_F16;
  model.settings.max_sequences = model.settings.max_samples = 4;
  model.settings.max_step_tokens = 128;
  model.settings.ranks = ranks;
  return model;
}

struct Engine {
  explicit Engine(const SmallModel& model)
      : config(model.config()), ranks(model.settings, RankModels(model).views.data()) {
    const auto weights = ModelData(model).random_weights();
    ranks.each([&](Rank& rank) {
      for (const auto& [slab, values] : weights) rank.model.weights().write(slab, values.data());
      rank.config.state_slots = config.state_slots;
      rank.backend->allocate_cache(config.block_count);
    });
    ranks.each([](Rank& rank) { rank.model.capture_cuda_graphs(); });
  }

  // Returns `logprobs_by_token`. One rank may fail in place of running.
  Values run(const StepData& data, int failing_rank = LB_NONE) {
    step.read(data.view(), config, ranks.first().model.decoder_inputs(), int(step.samples.size()));
    std::vector<lb_token_value> results(size_t(step.result_count));
    ranks.each([&](Rank& rank) { rank.model.begin(step); });
    ranks.each([&](Rank& rank) {
      if (rank.config.rank == failing_rank) throw std::runtime_error("it broke");
      rank.model.forward(nullptr);
      rank.model.sample();
      rank.backend->collect(results.data());
    });
    return reference::logprobs_by_token(step, results, config.vocab_size);
  }

  const Config config;
  Ranks ranks;
  Step step;
};

// A prompt whose next token a bias settles, then a decode that carries that token.
std::vector<StepData> prompt_and_decode(const SmallModel& model) {
  const int32_t table[] = {7};
  const std::vector<int32_t> tokens = Random(3).ints(6, 11);
  std::vector<StepData> steps(2, model.new_step());
  steps[0].add_chunk(tokens, table, 16, 0, 5);
  steps[1].add_chunk(tokens, table, 16, 5, 1).carried_sample = 0;
  for (StepData& step : steps) step.add_sample(greedy_sample(23));
  steps[0].samples[0].bias_count = 1;
  steps[0].biases = {{21, 100}};
  return steps;
}

std::string failure_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "";
}

}  // namespace

TEST(ranks_agree_with_the_reference) {
  std::vector<SmallModel> variants = model_variants();
  variants.push_back(with_moe(3, 3));  // all are chosen, so that rounding changes no choice
  for (const SmallModel& variant : layer_variants()) variants.push_back(variant);
  int turn = 0;
  for (const SmallModel& variant : variants) {
    const int count = turn++ % 2 ? 2 : 4;
    const SmallModel model = shared_by(has_ranks(count) ? count : 1, variant);
    describe_case("variant %d on %d ranks", turn, model.settings.ranks);
    Engine engine(model);
    reference::Runner expected(reference::make_backend, shared_by(1, variant));
    std::vector<StepData> steps = prompt_and_decode(model);
    steps.push_back(ragged_step(model, 4));
    for (const StepData& step : steps) CHECK(close(engine.run(step), expected.run(step), 0.01f));
  }
}

TEST(a_rank_that_fails_ends_the_step_for_all_and_the_engine_with_it) {
  if (!has_ranks(2)) return;
  Engine engine(shared_by(2, {}));
  const StepData step = prompt_and_decode({})[0];
  CHECK(failure_of([&] { engine.run(step, 1); }) == "rank 1: it broke");
  CHECK(failure_of([&] { engine.run(step); }) == "rank 1: it broke");
}

TEST(ranks_whose_models_differ_are_refused) {
  if (!has_ranks(2)) return;
  const SmallModel model = shared_by(2, {});
  RankModels models(model);
  models.data[1].cache_groups[0].window = 5;
  CHECK(failure_of([&] { Ranks(model.settings, models.views.data()); }) == "the ranks' models do not match");
}

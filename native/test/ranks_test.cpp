// Tensor parallelism, on whichever back end this is linked with.
#include "graph/ranks.h"

#include <cstdio>

#include "reference/runner.h"
#include "test/cases.h"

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
  model.shape.head_count = 4;
  model.shape.kv_head_count = model.shape.gated ? 2 : 4;
  model.shape.vocab_size = 23;
  model.settings.weight_format = model.settings.cache_format = LB_F16;
  model.settings.max_sequences = 4;
  model.settings.max_step_tokens = 128;
  model.settings.ranks = ranks;
  return model;
}

struct Engine {
  explicit Engine(const SmallModel& model) : config(model.config()), ranks(config) {
    const auto weights = random_weights(config);
    ranks.each([&](Rank& rank) {
      for (const auto& [slab, values] : weights) rank.decoder.weights().write(slab, values.data());
      rank.backend->allocate_cache(config.block_count);
    });
    ranks.each([](Rank& rank) { rank.decoder.capture_graphs(); });
  }

  // Every order's log-probabilities, by token. One rank may fail in place of running.
  Values run(const StepData& data, int failing_rank = LB_NONE) {
    step.read(data.view(), config, int(step.samples.size()));
    std::vector<lb_token_value> results(size_t(step.result_count));
    ranks.each([&](Rank& rank) { rank.decoder.begin(step); });
    ranks.each([&](Rank& rank) {
      if (rank.config.rank == failing_rank) throw std::runtime_error("it broke");
      rank.decoder.run(nullptr);
      rank.backend->collect(results.data());
    });
    Values logprobs;
    for (const SampleRequest& request : step.samples) {
      logprobs.resize(logprobs.size() + size_t(request.logprobs));
      for (int place = 1; place <= request.logprobs; ++place) {
        const lb_token_value result = results[request.first_result + place];
        logprobs.at(logprobs.size() - size_t(request.logprobs - result.token)) = result.value;
      }
    }
    return logprobs;
  }

  const Config config;
  Ranks ranks;
  Step step;
};

// A prompt whose next token a bias settles, then a decode that carries that token.
std::vector<StepData> prompt_and_decode() {
  const int32_t table[] = {7};
  const std::vector<int32_t> tokens = Random(3).ints(6, 11);
  std::vector<StepData> steps(2);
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
  int turn = 0;
  for (const SmallModel& variant : variants) {
    const int count = turn++ % 2 ? 2 : 4;
    const SmallModel model = shared_by(has_ranks(count) ? count : 1, variant);
    describe_case("variant %d on %d ranks", turn, model.settings.ranks);
    Engine engine(model);
    reference::Runner expected(reference::make_backend, shared_by(1, variant));
    std::vector<StepData> steps = prompt_and_decode();
    steps.push_back(ragged_step(model, 4));
    for (const StepData& step : steps) CHECK(close(engine.run(step), expected.run(step), 0.01f));
  }
}

TEST(a_rank_that_fails_ends_the_step_for_all_and_the_engine_with_it) {
  if (!has_ranks(2)) return;
  Engine engine(shared_by(2, {}));
  const StepData step = prompt_and_decode()[0];
  CHECK(failure_of([&] { engine.run(step, 1); }) == "rank 1: it broke");
  CHECK(failure_of([&] { engine.run(step); }) == "rank 1: it broke");
}

TEST(ranks_that_cannot_share_the_heads_are_refused) {
  CHECK(failure_of([] { shared_by(3, {}).config(); }) == "the ranks cannot share the heads evenly");
}

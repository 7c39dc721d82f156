#pragma once

#include "graph/model.h"
#include "reference/small_model.h"

namespace lb::reference {

// Each sample's log-probabilities, by token. A sample must have asked for all of them, or for none.
inline Values logprobs_by_token(const Step& step, const std::vector<lb_token_value>& results, int vocab_size) {
  Values logprobs;
  for (const SampleRequest& request : step.samples) {
    const size_t first = logprobs.size();
    logprobs.resize(first + size_t(vocab_size), NAN);
    for (int place = 1; place <= request.logprobs; ++place) {
      const lb_token_value result = results[request.first_result + place];
      logprobs.at(first + size_t(result.token)) = result.value;
    }
  }
  return logprobs;
}

// A small model with seeded weights, loaded into a back end.
struct Runner {
  Runner(MakeBackend make, const SmallModel& small_model) : Runner(make, small_model, ModelData(small_model)) {}
  Runner(MakeBackend make, const SmallModel& small_model, const ModelData& data)
      : config(small_model.config()),
        backend(start(make, config)),
        model(data.view(), config, *backend),
        empty_step(small_model.new_step()) {
    for (const auto& [slab, values] : data.random_weights()) model.weights().write(slab, values.data());
    model.capture_cuda_graphs();
  }

  // Returns `logprobs_by_token`.
  Values run(const StepData& data) {
    step.read(data.view(), config, model.decoder_inputs(), int(chosen.size()), model.encoder_inputs());
    model.begin(step);
    model.forward(nullptr);
    model.sample();
    std::vector<lb_token_value> results(size_t(step.result_count));
    backend->collect(results.data());
    chosen.clear();
    for (const SampleRequest& request : step.samples) chosen.push_back(results[request.first_result].token);
    return logprobs_by_token(step, results, config.vocab_size);
  }

  StepData chunk(const std::vector<int32_t>& tokens, const std::vector<int32_t>& table, int start) const {
    StepData data = empty_step;
    data.add_chunk(tokens, table.data(), config.block_size, start, int(tokens.size()) - start);
    data.add_sample(greedy_sample(config.vocab_size));
    return data;
  }

  const Config config;
  const std::unique_ptr<Backend> backend;
  Model model;
  const StepData empty_step;
  Step step;
  std::vector<int> chosen;
};

}  // namespace lb::reference

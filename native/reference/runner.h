#pragma once

#include "graph/decoder.h"
#include "reference/seeded.h"

namespace lb::reference {

// A small model with seeded weights, loaded into a back end.
struct Runner {
  Runner(MakeBackend make, const SmallModel& model)
      : config(model.config()), backend(start(make, config)), decoder(config, *backend) {
    for (const auto& [slab, values] : random_weights(config)) decoder.weights().write(slab, values.data());
    decoder.capture_graphs();
  }

  // Every order's log-probabilities, by token.
  Values run(const StepData& data) {
    step.read(data.view(), config, int(chosen.size()));
    decoder.begin(step);
    decoder.run(nullptr);
    std::vector<lb_token_value> results(size_t(step.result_count));
    backend->collect(results.data());
    Values logprobs(step.samples.size() * size_t(config.vocab_size), NAN);
    chosen.clear();
    for (const SampleRequest& request : step.samples) {
      for (int rank = 1; rank <= request.logprobs; ++rank) {
        const lb_token_value result = results[request.first_result + rank];
        logprobs.at(chosen.size() * size_t(config.vocab_size) + size_t(result.token)) = result.value;
      }
      chosen.push_back(results[request.first_result].token);
    }
    return logprobs;
  }

  StepData chunk(const std::vector<int32_t>& tokens, const std::vector<int32_t>& table, int start) const {
    StepData data;
    data.add_chunk(tokens, table.data(), config.block_size, start, int(tokens.size()) - start);
    data.add_sample(greedy_sample(config.vocab_size));
    return data;
  }

  const Config config;
  const std::unique_ptr<Backend> backend;
  Decoder decoder;
  Step step;
  std::vector<int> chosen;
};

}  // namespace lb::reference

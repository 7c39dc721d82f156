#pragma once

#include <vector>

#include "graph/step.h"

namespace lb::cpu {

// Chooses a token from a row of logits. It holds one thread's scratch space, and allocates nothing while sampling.
class Sampler {
 public:
  explicit Sampler(int vocab_size);

  // Changes `logits`, which must be padded as a FloatRows is. `last_token` ends the request's history, which may have
  // been written before that token was known.
  void sample(float* logits, const SampleRequest& request, int last_token, lb_token_value* results);

 private:
  void score_beam(float* logprobs, const SampleRequest& request, int last_token, lb_token_value* results);
  int choose(float* logits, const SampleRequest& request, int last_token);
  void penalize(float* logits, const SampleRequest& request, int last_token);
  const lb_token_value* largest(const float* logits, int count);
  int draw(const float* logits, float row_max, const SampleRequest& request);

  const int vocab_size_, padded_size_;
  std::vector<float> raw_, weights_, block_sums_;
  std::vector<int> block_starts_, occurrences_;
  std::vector<lb_token_value> heap_;
};

}  // namespace lb::cpu

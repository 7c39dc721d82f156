#include "cpu/sampler.h"

#include <set>

#include "cpu/tensors.h"
#include "reference/sampling.h"
#include "test/cases.h"

using namespace lb;
using namespace lb::test;

namespace {

std::vector<lb_token_value> sample(Values logits, const SampleRequest& request, int last_token = 0) {
  cpu::Sampler sampler(int(logits.size()));
  logits.resize(logits.size() + cpu::kColumnPadding, 1e9f);
  std::vector<lb_token_value> results(size_t(1 + std::max(request.logprobs, 0)));
  sampler.sample(logits.data(), request, last_token, results.data());
  return results;
}

SampleRequest plain_request(float temperature) {
  SampleRequest request{greedy_sample(), nullptr, nullptr, 0};
  request.temperature = temperature;
  return request;
}

// How many of 1,000 evenly spaced draws each token gets.
std::vector<int> shares(const Values& probabilities, SampleRequest request) {
  Values logits;
  for (float probability : probabilities) logits.push_back(std::log(probability));
  std::vector<int> counts(logits.size());
  for (int draw = 0; draw < 1000; ++draw) {
    request.uniform = (float(draw) + 0.5f) / 1000;
    ++counts.at(size_t(sample(logits, request)[0].token));
  }
  return counts;
}

}  // namespace

TEST(filters_leave_the_distributions_worked_by_hand) {
  using Counts = std::vector<int>;
  const Values probabilities{0.1f, 0.4f, 0.2f, 0.3f};
  SampleRequest request = plain_request(1);
  CHECK(shares(probabilities, request) == Counts{100, 400, 200, 300});
  CHECK(shares(probabilities, plain_request(0.5f)) == Counts{33, 534, 133, 300});
  CHECK(shares(probabilities, plain_request(1e-30f)) == Counts{0, 1000, 0, 0});
  request.top_p = 0.75f;  // the token that crosses it stays
  CHECK(shares(probabilities, request) == Counts{0, 444, 223, 333});
  request.top_k = 3;  // 0.7 of the 0.9 left is enough
  CHECK(shares(probabilities, request) == Counts{0, 571, 0, 429});
  request.top_p = 0;
  CHECK(shares(probabilities, request) == Counts{0, 1000, 0, 0});
  request = plain_request(1);
  request.min_p = 0.6f;
  CHECK(shares(probabilities, request) == Counts{0, 571, 0, 429});
  request = plain_request(1);
  request.top_k = 2;  // ties with the last stay
  CHECK(shares({0.2f, 0.1f, 0.2f, 0.6f}, request) == Counts{200, 0, 200, 600});
}

TEST(sampling_agrees_with_the_reference) {
  Random random(6);
  std::set<int> chosen;
  for (int trial = 0; trial < 600; ++trial) {
    describe_case("trial %d", trial);
    const int vocab = 1 + random.below(300);
    const Values logits = random.values(vocab, 6);
    StepData lists;
    const lb_sample_request rule = random_sample(random, vocab, lists);
    const SampleRequest request{rule, lists.biases.data(), lists.histories.data(), 0,
                                rule.bitmask == LB_NONE ? nullptr : lists.bitmasks.data()};
    const int last_token = random.below(vocab);
    const auto actual = sample(logits, request, last_token), expected = reference::sample(logits, request, last_token);
    for (size_t at = 0; at < expected.size(); ++at) {
      CHECK(actual[at].token == expected[at].token);
      CHECK(actual[at].value == expected[at].value || close({actual[at].value}, {expected[at].value}, 1e-5f));
    }
    chosen.insert(actual[0].token);
  }
  CHECK(chosen.size() > 100);
}

TEST(a_beam_is_scored_by_log_probabilities_after_biases_and_penalties) {
  const lb_token_value ban{3, -INFINITY};
  const int32_t seen = 1;
  SampleRequest request{greedy_sample(4), &ban, &seen, 0};
  request.scores_beam = request.bias_count = request.history_length = 1;
  request.repetition_penalty = 2;  // squares a probability
  const auto results = sample({std::log(10.0f), std::log(40.0f), std::log(20.0f), std::log(30.0f)}, request, seen);
  const std::pair<int, float> expected[] = {{2, 0.2f}, {2, 0.2f}, {1, 0.16f}, {0, 0.1f}, {3, 0.0f}};
  for (size_t at = 0; at < results.size(); ++at) {
    CHECK(results[at].token == expected[at].first);
    CHECK(std::abs(std::exp(results[at].value) - expected[at].second) < 1e-5f);
  }
}

TEST(a_bitmask_leaves_only_its_tokens) {
  const uint32_t allowed = 0b0101;
  SampleRequest request = plain_request(1);
  request.allowed = &allowed;
  CHECK(shares({0.1f, 0.4f, 0.3f, 0.2f}, request) == std::vector<int>{250, 0, 750, 0});
}

TEST(a_forced_token_is_reported_with_its_log_probability) {
  SampleRequest request{greedy_sample(1), nullptr, nullptr, 0};
  request.forced_token = 0;
  const auto results = sample({std::log(1.0f), std::log(3.0f)}, request);
  CHECK(results[0].token == 0 && results[1].token == 1);
  CHECK(close({std::exp(results[0].value), std::exp(results[1].value)}, {0.25f, 0.75f}, 1e-5f));
}

TEST(unusable_logits_give_no_token) {
  for (float temperature : {0.0f, 1.0f}) {
    for (int logprobs : {int{LB_NONE}, 2}) {
      SampleRequest request = plain_request(temperature);
      request.logprobs = logprobs;
      for (const Values& logits : {Values{1, NAN, 2}, Values{1, INFINITY, 2}, Values(3, -INFINITY)}) {
        CHECK(sample(logits, request)[0].token == LB_NONE);
      }
    }
  }
}

TEST(the_extreme_draws_never_take_a_banned_token) {
  SampleRequest request = plain_request(1);
  for (float uniform : {0.0f, 1 - 0x1p-24f}) {
    request.uniform = uniform;
    CHECK(sample({-INFINITY, 0, 0, -INFINITY}, request)[0].token == (uniform == 0 ? 1 : 2));
  }
}

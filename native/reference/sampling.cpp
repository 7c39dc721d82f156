#include "reference/sampling.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>

namespace lb::reference {
namespace {

bool usable(const std::vector<float>& logits) {
  return std::none_of(logits.begin(), logits.end(), [](float logit) { return std::isnan(logit); }) &&
         std::isfinite(*std::max_element(logits.begin(), logits.end()));
}

std::vector<int> likeliest_first(const std::vector<float>& logits) {
  std::vector<int> tokens(logits.size());
  std::iota(tokens.begin(), tokens.end(), 0);
  std::stable_sort(tokens.begin(), tokens.end(), [&](int a, int b) { return logits[a] > logits[b]; });
  return tokens;
}

std::vector<float> adjusted(std::vector<float> logits, const SampleRequest& request, int last_token) {
  for (int token = 0; token < int(logits.size()); ++token) {
    if (!request.allows(token)) logits[token] = -INFINITY;
  }
  for (int at = 0; at < request.bias_count; ++at) logits[request.biases[at].token] += request.biases[at].value;
  std::map<int, int> times_in_output;
  for (int at = 0; at < request.history_length; ++at) {
    times_in_output[at + 1 == request.history_length ? last_token : request.history[at]] += at >= request.prompt_length;
  }
  for (const auto& [token, times] : times_in_output) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / request.repetition_penalty : logit * request.repetition_penalty;
    if (times > 0) logit -= request.frequency_penalty * float(times) + request.presence_penalty;
  }
  return logits;
}

int choose(const std::vector<float>& logits, const SampleRequest& request) {
  if (!usable(logits)) return LB_NONE;
  const std::vector<int> ranked = likeliest_first(logits);
  if (request.temperature == 0 || request.top_k == 1) return ranked[0];

  std::vector<double> weights;
  for (float logit : logits) weights.push_back(std::exp(double(logit - logits[ranked[0]]) / request.temperature));
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const auto drop_below = [&](double floor) {
    std::replace_if(
        weights.begin(), weights.end(), [floor](double weight) { return weight < floor; }, 0.0);
  };
  drop_below(request.min_p);
  if (request.top_k > 0 && size_t(request.top_k) < ranked.size()) drop_below(weights[ranked[request.top_k - 1]]);
  if (request.top_p < 1) {
    size_t rank = 0;
    for (double missing = request.top_p * total(); (missing -= weights[ranked[rank]]) > 0;) ++rank;
    drop_below(weights[ranked[rank]]);
  }
  int token = 0;
  for (double left = request.uniform * total(); (left -= weights[token]) >= 0;) ++token;
  return token;
}

std::vector<float> log_probabilities(std::vector<float> logits) {
  const double row_max = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (float logit : logits) sum += std::exp(logit - row_max);
  for (float& logit : logits) logit = float(logit - row_max - std::log(sum));
  return logits;
}

}  // namespace

std::vector<lb_token_value> sample(const std::vector<float>& logits, const SampleRequest& request, int last_token) {
  std::vector<lb_token_value> results(size_t(1 + std::max(request.logprobs, 0)), {LB_NONE, 0});
  const std::vector<float> scores =
      adjusted(request.scores_beam ? log_probabilities(logits) : logits, request, last_token);
  if (request.forced_token == LB_NONE) {
    results[0].token = choose(scores, request);
  } else if (usable(logits)) {
    results[0].token = request.forced_token;
  }
  const std::vector<float>& ranked_by = request.scores_beam ? scores : logits;
  if (request.logprobs == LB_NONE || !usable(ranked_by)) return results;

  const std::vector<int> ranked = likeliest_first(ranked_by);
  const std::vector<float> values = request.scores_beam ? scores : log_probabilities(logits);
  for (int rank = 0; rank < request.logprobs; ++rank) results[1 + rank].token = ranked[rank];
  for (lb_token_value& result : results) {
    if (result.token != LB_NONE) result.value = values[result.token];
  }
  return results;
}

}  // namespace lb::reference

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

std::vector<float> adjusted(std::vector<float> logits, const Order& order, int last_token) {
  for (int at = 0; at < order.bias_count; ++at) logits[order.biases[at].token] += order.biases[at].value;
  std::map<int, int> times_in_output;
  for (int at = 0; at < order.history_length; ++at) {
    times_in_output[at + 1 == order.history_length ? last_token : order.history[at]] += at >= order.prompt_length;
  }
  for (const auto& [token, times] : times_in_output) {
    float& logit = logits[token];
    logit = logit > 0 ? logit / order.repetition_penalty : logit * order.repetition_penalty;
    if (times > 0) logit -= order.frequency_penalty * float(times) + order.presence_penalty;
  }
  return logits;
}

int choose(const std::vector<float>& logits, const Order& order) {
  if (!usable(logits)) return LB_NONE;
  const std::vector<int> ranked = likeliest_first(logits);
  if (order.temperature == 0 || order.top_k == 1) return ranked[0];

  std::vector<double> weights;
  for (float logit : logits) weights.push_back(std::exp(double(logit - logits[ranked[0]]) / order.temperature));
  const auto total = [&] { return std::accumulate(weights.begin(), weights.end(), 0.0); };
  const auto drop_below = [&](double floor) {
    std::replace_if(
        weights.begin(), weights.end(), [floor](double weight) { return weight < floor; }, 0.0);
  };
  drop_below(order.min_p);
  if (order.top_k > 0 && size_t(order.top_k) < ranked.size()) drop_below(weights[ranked[order.top_k - 1]]);
  if (order.top_p < 1) {
    size_t rank = 0;
    for (double missing = order.top_p * total(); (missing -= weights[ranked[rank]]) > 0;) ++rank;
    drop_below(weights[ranked[rank]]);
  }
  int token = 0;
  for (double left = order.uniform * total(); (left -= weights[token]) >= 0;) ++token;
  return token;
}

std::vector<float> log_probabilities(std::vector<float> logits) {
  const double peak = *std::max_element(logits.begin(), logits.end());
  double sum = 0;
  for (float logit : logits) sum += std::exp(logit - peak);
  for (float& logit : logits) logit = float(logit - peak - std::log(sum));
  return logits;
}

}  // namespace

std::vector<lb_token_value> sample(const std::vector<float>& logits, const Order& order, int last_token) {
  std::vector<lb_token_value> results(size_t(1 + std::max(order.logprobs, 0)), {LB_NONE, 0});
  const std::vector<float> scores = adjusted(order.scores_beam ? log_probabilities(logits) : logits, order, last_token);
  results[0].token = choose(scores, order);
  const std::vector<float>& ranked_by = order.scores_beam ? scores : logits;
  if (order.logprobs == LB_NONE || !usable(ranked_by)) return results;

  const std::vector<int> ranked = likeliest_first(ranked_by);
  const std::vector<float> values = order.scores_beam ? scores : log_probabilities(logits);
  for (int rank = 0; rank < order.logprobs; ++rank) results[1 + rank].token = ranked[rank];
  for (lb_token_value& result : results) {
    if (result.token != LB_NONE) result.value = values[result.token];
  }
  return results;
}

}  // namespace lb::reference

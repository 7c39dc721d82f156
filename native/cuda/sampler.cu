#include "cuda/logit_row.cuh"
#include "cuda/sampler.h"

namespace lb::cuda {
namespace {

__device__ bool is_finite(float value) { return fabsf(value) < INFINITY; }

// `counts` may hold anything beforehand. `last_token` stands for the history's last, which the host may not have known.
__device__ void penalize(float* logits, int* counts, const DeviceSampleRequest& request, int last_token) {
  const lb_sample_request& rule = request.rule;
  const auto for_each_past_token = [&](auto visit) {
    for (int at = threadIdx.x; at < rule.history_length; at += blockDim.x) {
      visit(at + 1 == rule.history_length ? last_token : request.history[at], at >= rule.prompt_length);
    }
    __syncthreads();
  };
  for_each_past_token([&](int token, bool) { atomicExch(&counts[token], 0); });
  for_each_past_token([&](int token, bool in_output) {
    if (in_output) atomicAdd(&counts[token], 1);
  });
  for_each_past_token([&](int token, bool) {
    const int times = atomicExch(&counts[token], LB_NONE);
    if (times == LB_NONE) return;  // another thread has this token
    float logit = logits[token];
    logit = logit > 0 ? logit / rule.repetition_penalty : logit * rule.repetition_penalty;
    if (times > 0) logit -= rule.frequency_penalty * float(times) + rule.presence_penalty;
    logits[token] = logit;
  });
}

__device__ int choose(const LogitRow& row, const lb_sample_request& rule) {
  const Candidate best = row.best();
  if (!is_finite(best.logit)) return LB_NONE;
  if (rule.temperature == 0 || rule.top_k == 1) return best.index;

  // Bounded, or the least temperatures would make the best token's exponent 0 times infinity.
  const float steepness = fminf(float(M_LOG2E) / rule.temperature, 1e38f);
  float deepest = INFINITY;
  const auto pv_product = [&](float logit) {
    const float depth = best.logit - logit, weight = fast_exp2(-depth * steepness);
    return depth <= deepest && weight >= rule.min_p ? weight : 0;
  };
  if (rule.top_k > 0 && rule.top_k < row.size) {
    deepest = row.depth_reaching(float(rule.top_k), best.logit, [](float) { return 1.0f; });
  }
  if (rule.top_p < 1)
    deepest = fminf(deepest, row.depth_reaching(rule.top_p * row.total(pv_product), best.logit, pv_product));
  return row.draw(rule.uniform, pv_product);
}

__device__ float log_sum_below(const LogitRow& row, float peak) {
  return logf(row.total([peak](float logit) { return expf(logit - peak); }));
}

// Logits that are not finite stay so.
__device__ void to_log_probabilities(const LogitRow& row, float* logits) {
  const float peak = row.best().logit, log_sum = log_sum_below(row, peak);
  row.for_each([=](int token, float logit) { logits[token] = logit - peak - log_sum; });
  __syncthreads();
}

__device__ void report(const LogitRow& raw, int token, const DeviceSampleRequest& request) {
  const int wanted = request.rule.logprobs;
  Candidate next = wanted == LB_NONE ? Candidate{INFINITY, LB_NONE} : raw.best();
  if (!is_finite(next.logit)) {
    for (int at = threadIdx.x; at <= max(wanted, 0); at += blockDim.x) request.results[at] = {at ? LB_NONE : token, 0};
    return;
  }
  const float peak = request.rule.scores_beam ? 0 : next.logit;
  const float log_sum = request.rule.scores_beam ? 0 : log_sum_below(raw, peak);
  if (threadIdx.x == 0) request.results[0] = {token, token == LB_NONE ? 0 : raw.logits[token] - peak - log_sum};
  for (int rank = 1; rank <= wanted; ++rank) {
    if (rank > 1) next = raw.best_below(next);
    if (threadIdx.x == 0) request.results[rank] = {next.index, next.logit - peak - log_sum};
  }
}

// A block an order.
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) sampler_kernel(SamplerArguments in) {
  const DeviceSampleRequest& request = in.samples.items[blockIdx.x];
  if (!request.results) return;
  const lb_sample_request rule = request.rule;
  const size_t first = size_t(blockIdx.x) * in.stride;
  RowScratch& scratch = *reinterpret_cast<RowScratch*>(shared_memory());
  float* logits = in.logits + first;
  const LogitRow raw{logits, in.vocab_size, scratch};

  if (rule.scores_beam) to_log_probabilities(raw, logits);
  if (rule.bias_count > 0 || rule.history_length > 0) {
    if (rule.logprobs != LB_NONE && !rule.scores_beam) {
      // Log-probabilities are those of the raw logits, so they must survive.
      logits = in.adjusted + first;
      raw.for_each([logits](int token, float logit) { logits[token] = logit; });
      __syncthreads();
    }
    for (int at = threadIdx.x; at < rule.bias_count; at += blockDim.x) {
      atomicAdd(&logits[request.biases[at].token], request.biases[at].value);
    }
    __syncthreads();
    penalize(logits, in.counts + first, request, in.rows[request.row].token);
  }

  const int token = choose({logits, in.vocab_size, scratch}, rule);
  if (threadIdx.x == 0) in.sampled_tokens[blockIdx.x] = token;
  report(raw, token, request);
}

}  // namespace

void sample(const SamplerArguments& arguments, cudaStream_t stream) {
  const int threads = std::max(threads_for(ceil_div(arguments.vocab_size, 16)), 2 * kWarpSize);
  launch(sampler_kernel, {dim3(arguments.samples.count), threads, sizeof(RowScratch)}, stream, arguments);
}

}  // namespace lb::cuda

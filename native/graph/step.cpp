#include "graph/step.h"

#include <algorithm>
#include <cmath>

#include "graph/numbers.h"

namespace lb {
namespace {

constexpr int kMaxPositions = 1 << 24;  // a float holds every position below this exactly

bool all_within(const int32_t* values, int count, int limit) {
  return std::all_of(values, values + count, [limit](int value) { return within(value, limit); });
}

}  // namespace

void Step::read(const lb_step& step, const Config& config, int previous_samples) {
  require(step.chunk_count > 0 && step.sample_count >= 0 && step.copy_count >= 0, "a step needs a chunk");
  read_chunks(step, config, previous_samples);
  read_embeddings(step, config);
  read_samples(step, config);
  copies.assign(step.copies, step.copies + step.copy_count);
  for (const lb_block_copy& copy : copies) {
    require(within(copy.from, config.block_count) && within(copy.to, config.block_count) && copy.from != copy.to,
            "a block copy is outside the cache, or onto itself");
  }
}

void Step::read_chunks(const lb_step& step, const Config& config, int previous_samples) {
  chunks.clear();
  rows.clear();
  const int positions = config.uses_rope() ? kMaxPositions : config.learned_positions;
  const int32_t* blocks = step.blocks;
  for (int index = 0; index < step.chunk_count; ++index) {
    const Chunk chunk{step.chunks[index], int(rows.size()), blocks};
    require(chunk.start >= 0 && chunk.length > 0 && chunk.length <= positions - chunk.start,
            "a chunk is empty, or past the model's last position");
    require(chunk.carried_sample == LB_NONE || within(chunk.carried_sample, previous_samples),
            "a chunk carries a sample that the previous step did not ask for");
    const int block_count = ceil_div(chunk.start + chunk.length, config.block_size);
    require(all_within(blocks, block_count, config.block_count), "a block is outside the cache");
    const int32_t* tokens = step.tokens + chunk.first_row;
    require(all_within(tokens, chunk.length, config.vocab_size), "a token is outside the vocabulary");

    for (int offset = 0; offset < chunk.length; ++offset) {
      const float rope_theta_scale = step.rope_theta_scales[rows.size()];
      require(rope_theta_scale > 0, "a rope scale is not positive");
      rows.push_back({index, chunk.start + offset, tokens[offset], rope_theta_scale, nullptr});
    }
    chunks.push_back(chunk);
    blocks += block_count;
  }
}

void Step::read_embeddings(const lb_step& step, const Config& config) {
  for (int index = 0; index < step.embedded_count; ++index) {
    const int row = step.embedded[index];
    require(within(row, int(rows.size())) && (index == 0 || row > step.embedded[index - 1]),
            "embeddings do not follow the step's tokens");
    rows[size_t(row)].embedding = step.embeddings + size_t(index) * size_t(config.hidden_size);
  }
}

void Step::read_samples(const lb_step& step, const Config& config) {
  samples.clear();
  result_count = 0;
  const lb_token_value* biases = step.biases;
  const int32_t* history = step.histories;
  for (int index = 0; index < step.sample_count; ++index) {
    const SampleRequest request{step.samples[index], biases, history, result_count};
    require(within(request.chunk, step.chunk_count) && (samples.empty() || request.chunk > samples.back().chunk),
            "samples do not follow their chunks");
    require(request.bias_count >= 0 && request.history_length >= 0 && request.prompt_length >= 0,
            "a count is negative");
    require(request.repetition_penalty > 0 && request.temperature >= 0 && request.min_p >= 0 && request.min_p <= 1 &&
                request.top_k >= 0 && request.top_p >= 0 && request.uniform >= 0 && request.uniform < 1,
            "a sampling setting is out of range");
    require(request.logprobs == LB_NONE || within(request.logprobs, config.vocab_size + 1),
            "more log-probabilities were ordered than there are tokens");
    require(!request.scores_beam || (request.logprobs != LB_NONE && request.temperature == 0),
            "a beam's sample must report log-probabilities, and draw nothing");
    require(all_within(history, request.history_length, config.vocab_size), "a past token is outside the vocabulary");
    for (int bias = 0; bias < request.bias_count; ++bias) {
      require(within(biases[bias].token, config.vocab_size), "a biased token is outside the vocabulary");
    }

    samples.push_back(request);
    biases += request.bias_count;
    history += request.history_length;
    result_count += 1 + std::max(request.logprobs, 0);
  }
}

float rope_frequency_scale(float theta_scale, int index, int head_size) {
  return theta_scale == 1 ? 1 : float(std::pow(double(theta_scale), -2.0 * index / head_size));
}

}  // namespace lb

#include "graph/step.h"

#include <algorithm>
#include <cmath>

#include "graph/numbers.h"

namespace lb {
namespace {

bool all_within(const int32_t* values, int count, int limit) {
  return std::all_of(values, values + count, [limit](int value) { return within(value, limit); });
}

void check_sampling_params(const SampleRequest& request, int vocab_size) {
  require(request.bias_count >= 0 && request.history_length >= 0 && request.prompt_length >= 0, "a count is negative");
  require(request.repetition_penalty > 0 && request.temperature >= 0 && std::isfinite(request.temperature) &&
              request.min_p >= 0 && request.min_p <= 1 && request.top_k >= 0 && request.top_p >= 0 &&
              request.uniform >= 0 && request.uniform < 1,
          "a sampling param is out of range");
  require(request.logprobs == LB_NONE || within(request.logprobs, vocab_size + 1),
          "more log-probabilities were asked for than there are tokens");
  require(request.forced_token == LB_NONE || within(request.forced_token, vocab_size),
          "a forced token is outside the vocabulary");
  require(!request.scores_beam ||
              (request.logprobs != LB_NONE && request.temperature == 0 && request.forced_token == LB_NONE),
          "a beam's sample must report log-probabilities, and be greedy");
  require(all_within(request.history, request.history_length, vocab_size), "a past token is outside the vocabulary");
  for (int bias = 0; bias < request.bias_count; ++bias) {
    require(within(request.biases[bias].token, vocab_size), "a biased token is outside the vocabulary");
  }
}

}  // namespace

void Step::read(const lb_step& step, const Config& config, const DecoderInputs& decoder, int previous_samples,
                const EncoderInputs& encoder) {
  require(step.chunk_count > 0 || step.encoder_work_count > 0, "a step needs a chunk, or encoder work");
  require(step.chunk_count >= 0 && step.encoder_work_count >= 0 && step.sample_count >= 0 && step.copy_count >= 0 &&
              step.bitmask_count >= 0,
          "a count is negative");
  require(!step.encoder_slots || !encoder.stage_merges.empty(), "the model has no encoder");
  embedding_width = decoder.embedding_width;
  read_chunks(step, config, previous_samples);
  read_rows(step, config, decoder.positions);
  find_last_visible();
  read_state_slots(step, config);
  read_samples(step, config);
  list_sampled_rows();
  copies.assign(step.copies, step.copies + step.copy_count);
  for (const lb_block_copy& copy : copies) {
    require(within(copy.from, config.block_count) && within(copy.to, config.block_count) && copy.from != copy.to,
            "a block copy is outside the cache, or onto itself");
  }
  // On a copy, so that a step that is refused changes nothing.
  EncoderProgress progress = progress_;
  encoder_runs.clear();
  for (int index = 0; index < step.encoder_work_count; ++index) {
    progress.advance(step.encoder_work[index], encoder, config, encoder_runs);
  }
  progress_ = std::move(progress);
}

void Step::read_chunks(const lb_step& step, const Config& config, int previous_samples) {
  chunks.clear();
  const int32_t* table = step.block_tables;
  for (int index = 0, first_row = 0; index < step.chunk_count; ++index) {
    const lb_chunk& given = step.chunks[index];
    require(given.start >= 0 && given.length > 0 && given.length <= kMaxWidth - std::max(given.start, first_row),
            "a chunk is empty, or past the model's last position");
    require(given.carried_sample == LB_NONE || within(given.carried_sample, previous_samples),
            "a chunk carries a sample that the previous step did not ask for");
    const int table_length = ceil_div(given.start + given.length, config.block_size);
    chunks.push_back({given, first_row, table_length, table});
    for (const CacheGroup& group : config.cache_groups) {
      const int first_read = std::max(given.start + 1 - group.window, 0) / config.block_size;
      require(all_within(table + first_read, table_length - first_read, config.block_count),
              "a block is outside the cache");
      table += table_length;
    }
    first_row += given.length;
  }
}

void Step::read_rows(const lb_step& step, const Config& config, int position_limit) {
  rows.clear();
  for (int index = 0; index < step.chunk_count; ++index) {
    const Chunk& chunk = chunks[size_t(index)];
    for (int position = chunk.start; position < chunk.start + chunk.length; ++position) {
      const size_t at = rows.size();
      const float theta_scale = step.rope_theta_scales ? step.rope_theta_scales[at] : 1;
      Row row{index, step.tokens[at], position, {position, position, position}, theta_scale, nullptr};
      if (step.positions) std::copy_n(step.positions + 3 * at, 3, row.positions);
      if (step.encoder_slots) row.encoder_slot = step.encoder_slots[at];
      require(row.encoder_slot == LB_NONE || within(row.encoder_slot, config.encoder_slots),
              "a slot is outside the encoder cache");
      require(within(row.token, config.vocab_size), "a token is outside the vocabulary");
      require(all_within(row.positions, 3, position_limit),
              "a position is negative, or past the model's last position");
      require(theta_scale > 0, "a rope scale is not positive");
      rows.push_back(row);
    }
  }
  for (int index = 0; index < step.embedded_row_count; ++index) {
    const int row = step.embedded_rows[index];
    require(within(row, int(rows.size())) && (index == 0 || row > step.embedded_rows[index - 1]),
            "embeddings do not follow the step's rows");
    require(rows[size_t(row)].encoder_slot == LB_NONE, "a row has both a supplied embedding and a slot");
    rows[size_t(row)].embedding = step.embeddings + size_t(index) * size_t(embedding_width);
  }
}

void Step::find_last_visible() {
  for (size_t at = rows.size(); at-- > 0;) {
    Row& row = rows[at];
    const Row* next = at + 1 < rows.size() && rows[at + 1].chunk == row.chunk ? &rows[at + 1] : nullptr;
    const bool sees_next = next && row.encoder_slot != LB_NONE && next->encoder_slot != LB_NONE;
    row.last_visible = sees_next ? next->last_visible : row.cache_position;
  }
}

void Step::read_state_slots(const lb_step& step, const Config& config) {
  if (config.state.layer_count == 0 || rows.empty()) return;
  require(step.saved_states, "a step does not say where its recurrent state goes");
  const auto checked = [&](int slot) {
    require(slot == LB_NONE || within(slot, config.state_slots), "a state slot is outside the pool");
    return slot;
  };
  used_slots_.clear();
  for (size_t at = 0; at < rows.size(); ++at) {
    rows[at].saved_state = checked(step.saved_states[at]);
    if (rows[at].saved_state != LB_NONE) used_slots_.push_back(rows[at].saved_state);
  }
  std::sort(used_slots_.begin(), used_slots_.end());
  require(std::adjacent_find(used_slots_.begin(), used_slots_.end()) == used_slots_.end(),
          "a state slot is written twice in a step");
  for (const Chunk& chunk : chunks) {
    const int read = checked(chunk.state_slot), written = rows[size_t(chunk.first_row + chunk.length - 1)].saved_state;
    require(written != LB_NONE, "a chunk does not save its state");
    require(read == written || !std::binary_search(used_slots_.begin(), used_slots_.end(), read),
            "a chunk reads a state slot that the step writes before the chunk ends");
  }
}

void Step::list_sampled_rows() {
  sampled_chunks.clear();
  sampled_rows.clear();
  for (const SampleRequest& request : samples) {
    Row& row = sampled_rows.emplace_back(rows[size_t(request.row)]);
    Chunk& chunk = sampled_chunks.emplace_back(chunks[size_t(row.chunk)]);
    chunk.start = row.cache_position;
    chunk.length = 1;
    chunk.first_row = row.chunk = int(sampled_rows.size()) - 1;
  }
}

void Step::read_samples(const lb_step& step, const Config& config) {
  samples.clear();
  result_count = 0;
  const lb_token_value* biases = step.biases;
  const int32_t* history = step.histories;
  for (int index = 0; index < step.sample_count; ++index) {
    SampleRequest request{step.samples[index], biases, history, result_count};
    require(within(request.row, int(rows.size())) && (samples.empty() || request.row > samples.back().row),
            "samples do not follow the step's rows");
    check_sampling_params(request, config.vocab_size);
    require(request.bitmask == LB_NONE || within(request.bitmask, step.bitmask_count), "the step has no such bitmask");
    samples.push_back(request);
    biases += request.bias_count;
    history += request.history_length;
    result_count += 1 + std::max(request.logprobs, 0);
  }
  bitmask_count = step.bitmask_count;
  set_bitmasks(step.bitmasks, config);
  if (awaits_bitmasks()) copy_sampling_lists(step, biases, history);
}

void Step::copy_sampling_lists(const lb_step& step, const lb_token_value* biases_end, const int32_t* histories_end) {
  biases_.assign(step.biases, biases_end);
  histories_.assign(step.histories, histories_end);
  for (SampleRequest& request : samples) {
    request.biases = biases_.data() + (request.biases - step.biases);
    request.history = histories_.data() + (request.history - step.histories);
  }
}

void Step::set_bitmasks(const uint32_t* given, const Config& config) {
  bitmasks = given;
  for (SampleRequest& request : samples) {
    if (given && request.bitmask != LB_NONE)
      request.allowed = given + size_t(request.bitmask) * size_t(config.bitmask_words());
  }
}

float rope_angle(const Rope& rope, int pair, const Row& row, bool long_rope) {
  float frequency = (long_rope ? rope.long_frequencies : rope.frequencies)[size_t(pair)];
  if (row.rope_theta_scale != 1) {
    frequency *= float(std::pow(double(row.rope_theta_scale), -1.0 * pair / rope.pair_count()));
  }
  return float(row.positions[rope.axes[size_t(pair)]]) * frequency;
}

}  // namespace lb

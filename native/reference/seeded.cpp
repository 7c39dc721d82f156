#include "reference/seeded.h"

#include <numeric>

namespace lb::reference {

Values Random::values(int count, float spread, float center) {
  Values values(size_t(count), center);
  for (float& value : values) value += spread * (2 * unit() - 1);
  return values;
}

Values Random::weights(int count, float spread, float center) {
  Values rounded = values(count, spread, center);
  for (float& value : rounded) value = bit_cast<float>(bit_cast<uint32_t>(value) & 0xffff0000u);
  return rounded;
}

std::vector<int32_t> Random::ints(int count, int limit) {
  std::vector<int32_t> ints(size_t(count), 0);
  for (int32_t& value : ints) value = below(limit);
  return ints;
}

std::vector<int32_t> Random::permutation(int count) {
  std::vector<int32_t> order(size_t(count), 0);
  std::iota(order.begin(), order.end(), 0);
  for (int at = count - 1; at > 0; --at) std::swap(order[at], order[below(at + 1)]);
  return order;
}

std::unique_ptr<Backend> start(MakeBackend make, const Config& config) {
  auto backend = make(config);
  backend->allocate_cache(config.block_count);
  return backend;
}

std::unique_ptr<Weight> make_vector(Backend& backend, const Values& values) {
  auto vector = backend.make_vector(int(values.size()));
  vector->write({0, LB_F32, 0, int(values.size()), 1, false}, values.data());
  return vector;
}

lb_sample_request greedy_sample(int logprobs) {
  lb_sample_request request{};
  request.repetition_penalty = request.top_p = 1;
  request.bitmask = request.forced_token = LB_NONE;
  request.logprobs = logprobs;
  return request;
}

lb_chunk& StepData::add_chunk(const std::vector<int32_t>& sequence, const int32_t* table, int block_size, int start,
                              int length, float rope_theta_scale) {
  rope_theta_scales.insert(rope_theta_scales.end(), size_t(length), rope_theta_scale);
  tokens.insert(tokens.end(), sequence.begin() + start, sequence.begin() + start + length);
  for (int group = 0; group < int(windows.size()); ++group) {
    for (int entry = 0; entry < ceil_div(start + length, block_size); ++entry) {
      const bool left_window = (entry + 1) * block_size <= start + 1 - windows[size_t(group)];
      block_tables.push_back(left_window ? LB_NONE : table[entry] + group * blocks_per_group);
    }
  }
  if (has_state) {
    saved_states.resize(tokens.size(), LB_NONE);
    saved_states.back() = table[0];
  }
  return chunks.emplace_back(lb_chunk{start, length, LB_NONE, false, has_state && start > 0 ? table[0] : LB_NONE});
}

void StepData::embed(int offset, int count, const Values& rows) {
  const int first = int(tokens.size()) - chunks.back().length + offset;
  for (int at = first; at < first + count; ++at) embedded_rows.push_back(at);
  embeddings.insert(embeddings.end(), rows.begin(), rows.end());
}

void StepData::add_sample(lb_sample_request request, int rows_back) {
  request.row = int(tokens.size()) - 1 - rows_back;
  samples.push_back(request);
}

lb_step StepData::view() const {
  return {chunks.data(),
          tokens.data(),
          positions.empty() ? nullptr : positions.data(),
          rope_theta_scales.data(),
          encoder_slots.empty() ? nullptr : encoder_slots.data(),
          block_tables.data(),
          embedded_rows.data(),
          embeddings.data(),
          samples.data(),
          biases.data(),
          histories.data(),
          bitmasks.data(),
          copies.data(),
          encoder_work.data(),
          int(chunks.size()),
          int(embedded_rows.size()),
          int(samples.size()),
          bitmask_count,
          int(copies.size()),
          int(encoder_work.size()),
          saved_states.empty() ? nullptr : saved_states.data()};
}

}  // namespace lb::reference

// Seeded values and steps, on which a back end is compared with the reference.
#pragma once

#include <climits>
#include <random>

#include "graph/numbers.h"
#include "reference/reference_backend.h"

namespace lb::reference {

using Values = std::vector<float>;
using MakeBackend = std::unique_ptr<Backend> (*)(const Config&);

// The standard distributions differ between libraries; the engine's raw output does not.
class Random {
 public:
  explicit Random(unsigned seed) : bits_(seed) {}

  int below(int limit) { return int(bits_() % unsigned(limit)); }
  uint32_t word() { return uint32_t(bits_()); }
  float unit() { return float(bits_() >> 8) * 0x1p-24f; }
  Values values(int count, float spread, float center = 0);
  // Values that a bf16 holds exactly.
  Values weights(int count, float spread, float center = 0);
  std::vector<int32_t> ints(int count, int limit);
  std::vector<int32_t> permutation(int count);

 private:
  std::mt19937 bits_;
};

std::unique_ptr<Weight> make_vector(Backend& backend, const Values& values);

lb_sample_request greedy_sample(int logprobs = LB_NONE);

// A back end with its cache.
std::unique_ptr<Backend> start(MakeBackend make, const Config& config);

// The arrays behind an lb_step.
struct StepData {
  // `sequence` and `table` start at position 0. Blocks that have left a group's window become LB_NONE.
  lb_chunk& add_chunk(const std::vector<int32_t>& sequence, const int32_t* table, int block_size, int start, int length,
                      float rope_theta_scale = 1);
  // Supplies embeddings for `count` tokens of the last chunk, from its token `offset` on.
  void embed(int offset, int count, const Values& rows);
  // Asks for a sample after the last chunk, or after the row that is `rows_back` before its end.
  void add_sample(lb_sample_request request, int rows_back = 0);
  lb_step view() const;

  // One for each cache group. Group g uses a chunk's table with g * blocks_per_group added.
  std::vector<int> windows{INT_MAX};
  int blocks_per_group = 0;
  bool has_state = false;  // a sequence's slot then has the number of its first block

  std::vector<lb_chunk> chunks;
  std::vector<int32_t> tokens, positions, encoder_slots, block_tables, embedded_rows, histories, saved_states;
  Values rope_theta_scales, embeddings;
  std::vector<lb_sample_request> samples;
  std::vector<lb_token_value> biases;
  std::vector<uint32_t> bitmasks;
  int bitmask_count = 0;
  std::vector<lb_block_copy> copies;
  std::vector<lb_encoder_work> encoder_work;
};

}  // namespace lb::reference

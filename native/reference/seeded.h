// Seeded inputs and small models, on which a back end is compared with the reference.
#pragma once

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
  float unit() { return float(bits_() >> 8) * 0x1p-24f; }
  Values values(int count, float spread, float centre = 0);
  // Values that a bf16 holds exactly.
  Values weights(int count, float spread, float centre = 0);
  std::vector<int32_t> ints(int count, int limit);
  std::vector<int32_t> permutation(int count);

 private:
  std::mt19937 bits_;
};

// A small Llama, with sizes that fill no vector or panel evenly.
struct SmallModel {
  SmallModel();
  Values rope_frequencies() const;
  Config config() const;

  lb_shape shape{};
  double rope_base = 1e4;
  lb_settings settings{2, LB_BF16, LB_F32, 16, 2048, 128, 2048, true, 1, 0, 0, 0, 0};
  int block_count = 160;
  std::vector<int32_t> windows{LB_NONE, LB_NONE}, sparse_layers{false, false};
};

// Every weight of the model, whole, in f32.
std::vector<std::pair<lb_slab, Values>> random_weights(const Config& config);

std::unique_ptr<Weight> make_vector(Backend& backend, const Values& values);

lb_sample_request greedy_sample(int logprobs = LB_NONE);

// A back end with its cache.
std::unique_ptr<Backend> start(MakeBackend make, const Config& config);

// The arrays behind an lb_step.
struct StepData {
  // `sequence` and `table` start at position 0.
  lb_chunk& add_chunk(const std::vector<int32_t>& sequence, const int32_t* table, int block_size, int start, int length,
                      float rope_theta_scale = 1);
  // Supplies embeddings for `count` tokens of the last chunk, from its token `offset` on.
  void embed(int offset, int count, const Values& rows);
  // Orders a sample after the last chunk.
  void add_sample(lb_sample_request request);
  lb_step view() const;

  std::vector<lb_chunk> chunks;
  std::vector<int32_t> tokens, blocks, embedded, histories;
  Values rope_theta_scales, embeddings;
  std::vector<lb_sample_request> samples;
  std::vector<lb_token_value> biases;
  std::vector<lb_block_copy> copies;
};

}  // namespace lb::reference

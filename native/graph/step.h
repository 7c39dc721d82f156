#pragma once

#include <vector>

#include "graph/config.h"

namespace lb {

struct Chunk : lb_chunk {
  int first_row;  // in the step's activations
  const int32_t* blocks;
};

struct SampleRequest : lb_sample_request {
  const lb_token_value* biases;
  const int32_t* history;
  int first_result;
};

// One token of the step.
struct Row {
  int chunk, position, token;
  float rope_theta_scale;
  const float* embedding;  // in place of the token's, or null
};

// A checked view of an lb_step, valid while that is. No kernel needs to check an index again.
struct Step {
  // `previous_samples` is how many samples the step before this one ordered.
  void read(const lb_step& step, const Config& config, int previous_samples);

  int last_row(const SampleRequest& request) const {
    return chunks[request.chunk].first_row + chunks[request.chunk].length - 1;
  }

  std::vector<Chunk> chunks;
  std::vector<Row> rows;
  std::vector<SampleRequest> samples;
  std::vector<lb_block_copy> copies;
  int result_count = 0;

 private:
  void read_chunks(const lb_step& step, const Config& config, int previous_samples);
  void read_embeddings(const lb_step& step, const Config& config);
  void read_samples(const lb_step& step, const Config& config);
};

// The factor by which a token's `rope_theta_scale` changes rope frequency `index`.
float rope_frequency_scale(float theta_scale, int index, int head_size);

}  // namespace lb

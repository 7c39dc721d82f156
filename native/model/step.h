#pragma once

#include <vector>

#include "model/config.h"

namespace lb {

struct Chunk : lb_chunk {
  int first_row;  // in the step's activations
  const int32_t* blocks;
};

struct Order : lb_order {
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
  // `previous_orders` is how many samples the step before this one ordered.
  void read(const lb_step& step, const Config& config, int previous_orders);

  int last_row(const Order& order) const { return chunks[order.chunk].first_row + chunks[order.chunk].length - 1; }

  std::vector<Chunk> chunks;
  std::vector<Row> rows;
  std::vector<Order> orders;
  std::vector<lb_block_copy> copies;
  int result_count = 0;

 private:
  void read_chunks(const lb_step& step, const Config& config, int previous_orders);
  void read_embeddings(const lb_step& step, const Config& config);
  void read_orders(const lb_step& step, const Config& config);
};

// The factor by which a token's `rope_theta_scale` changes rope frequency `index`.
float rope_frequency_scale(float theta_scale, int index, int head_size);

}  // namespace lb

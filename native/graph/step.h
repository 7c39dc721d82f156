#pragma once

#include <vector>

#include "graph/piece.h"

namespace lb {

struct Chunk : lb_chunk {
  // Entries that lie wholly before the window of the chunk's first token may hold anything.
  const int32_t* block_table(int cache_group) const {
    return block_tables + size_t(cache_group) * size_t(table_length);
  }

  int first_row;  // in the step's activations
  int table_length;
  const int32_t* block_tables;
};

struct SampleRequest : lb_sample_request {
  bool allows(int token) const { return !allowed || (allowed[token / 32] >> token % 32 & 1); }

  const lb_token_value* biases;
  const int32_t* history;
  int first_result;
  const uint32_t* allowed = nullptr;  // its bitmask, or null
};

// One token of the step.
struct Row {
  int chunk, token;
  int cache_position;
  int positions[3];  // for RoPE; learned position embeddings take the first
  float rope_theta_scale;
  const float* embedding;      // in place of the token's, or null
  int encoder_slot = LB_NONE;  // also in place of the token's embedding
  int last_visible = 0;        // the last cache position that it sees in a bidirectional group
  int saved_state = LB_NONE;   // the slot that gets the recurrent state after it
};

// What the decoder's embedding op can take.
struct DecoderInputs {
  bool operator==(const DecoderInputs& other) const {
    return embedding_width == other.embedding_width && positions == other.positions;
  }

  int embedding_width;
  int positions = kMaxWidth;  // a float holds every position below this default exactly
};

// A checked view of an lb_step, valid while that is. No kernel needs to check an index again.
// A step that awaits its bitmasks has a copy of all that sampling reads.
struct Step {
  // `previous_samples` is the sample count of the step before this one.
  void read(const lb_step& step, const Config& config, const DecoderInputs& decoder, int previous_samples,
            const EncoderInputs& encoder = {});
  bool awaits_bitmasks() const { return bitmask_count > 0 && !bitmasks; }
  void set_bitmasks(const uint32_t* given, const Config& config);
  // After encoder work has failed, its piece cannot be continued.
  void abandon_piece() { progress_ = {}; }

  int embedding_width = 0;
  std::vector<EncoderRun> encoder_runs;
  std::vector<Chunk> chunks;
  std::vector<Row> rows;
  std::vector<SampleRequest> samples;
  // For ops that attend from the sampled rows alone: each of those rows, and a chunk of just that row.
  std::vector<Chunk> sampled_chunks;
  std::vector<Row> sampled_rows;
  std::vector<lb_block_copy> copies;
  const uint32_t* bitmasks = nullptr;
  int bitmask_count = 0;
  int result_count = 0;

 private:
  void read_chunks(const lb_step& step, const Config& config, int previous_samples);
  void read_rows(const lb_step& step, const Config& config, int position_limit);
  void find_last_visible();
  void read_state_slots(const lb_step& step, const Config& config);
  void list_sampled_rows();
  void read_samples(const lb_step& step, const Config& config);
  void copy_sampling_lists(const lb_step& step, const lb_token_value* biases_end, const int32_t* histories_end);

  EncoderProgress progress_;
  std::vector<int> used_slots_;
  std::vector<lb_token_value> biases_;
  std::vector<int32_t> histories_;
};

// The angle by which RoPE rotates one pair of a row's heads. It is rounded to a float, as it was in training.
float rope_angle(const Rope& rope, int pair, const Row& row, bool long_rope);

}  // namespace lb

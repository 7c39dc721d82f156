// The encoder's side of a step: the piece of an image that is being encoded, and which parts of that the step does.
#pragma once

#include <memory>
#include <vector>

#include "graph/config.h"

namespace lb {

// What an encoder graph can take. Without an encoder, it has no stages.
struct EncoderInputs {
  bool operator==(const EncoderInputs& other) const;

  std::vector<bool> stage_merges;  // for each stage, whether it runs on output rows
  int patch_size = 0;
  int merge_factor = 0;
  int position_count = 0;  // of its position table, if it has one
  bool has_class_token = false, has_rope = false;
  int rows_at_once = 0;  // a whole number of slices
};

// A checked copy of an lb_piece, in which each list has equally many entries for each row or output row.
struct Piece {
  Piece(const lb_piece& given, const EncoderInputs& encoder, const Config& config);

  int row_count() const { return int(patches.size()); }
  const uint8_t* pixels_of(int row) const { return pixels.data() + size_t(row) * patch_bytes; }

  size_t patch_bytes;
  std::vector<uint8_t> pixels;  // by row, y, x and channel
  std::vector<int32_t> patches;
  int positions_per_row = 0;
  std::vector<int32_t> position_ids;
  std::vector<float> position_weights;
  std::vector<int32_t> rope_positions;
  std::vector<Span> windows;  // each row's
  int merge_factor;
  std::vector<int32_t> merged_rows, slots;
};

// One pass through a stage's ops. A stage's runs come in order, and the first starts at row 0.
struct EncoderRun {
  std::shared_ptr<const Piece> piece;
  int stage;
  bool merges;
  Span rows;
};

// The piece that is under way, which lasts from step to step.
class EncoderProgress {
 public:
  // Checks that the work starts a piece or continues this one, and appends its runs.
  void advance(const lb_encoder_work& work, const EncoderInputs& encoder, const Config& config,
               std::vector<EncoderRun>& runs);

 private:
  std::shared_ptr<const Piece> piece_;
  int slices_done_ = 0;
};

// One run of each stage, on a blank piece that writes slot 0.
std::vector<EncoderRun> make_warm_up_runs(const EncoderInputs& encoder, const Config& config);

}  // namespace lb

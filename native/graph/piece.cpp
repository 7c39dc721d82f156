#include "graph/piece.h"

#include <tuple>

#include "graph/numbers.h"

namespace lb {
namespace {

constexpr int kSliceRows = LB_ENCODER_SLICE_ROWS;
constexpr int kMaxPositionsPerRow = 16;  // bicubic interpolation's

std::vector<int32_t> copy_indices(const int32_t* given, size_t count, int limit, const char* otherwise) {
  require(given && std::all_of(given, given + count, [limit](int index) { return within(index, limit); }), otherwise);
  return {given, given + count};
}

std::vector<uint8_t> cut_patches(const lb_piece& given, const EncoderInputs& encoder) {
  const int size = encoder.patch_size;
  require(given.pixels && given.width >= size && given.height >= size, "a piece is smaller than a patch");
  const int across = given.width / size;
  const size_t line_bytes = 3 * size_t(size);
  std::vector<uint8_t> pixels(size_t(given.row_count) * size * line_bytes);
  for (int row = 0; row < given.row_count; ++row) {
    const int patch = given.patches[row];
    if (patch == LB_NONE && encoder.has_class_token) continue;
    require(patch >= 0 && patch / across < given.height / size, "a patch is outside its piece");
    for (size_t y = 0; y < size_t(size); ++y) {
      const size_t first = (size_t(patch / across) * size + y) * given.width + patch % across * size;
      std::copy_n(given.pixels + 3 * first, line_bytes, &pixels[(size_t(row) * size + y) * line_bytes]);
    }
  }
  return pixels;
}

std::vector<Span> list_windows(const lb_piece& given) {
  if (!given.window_ends) return std::vector<Span>(size_t(given.row_count), {0, given.row_count});
  std::vector<Span> windows;
  for (int index = 0; index < given.window_count; ++index) {
    const int first = int(windows.size()), end = given.window_ends[index];
    require(end > first && end <= given.row_count, "an attention window is empty, or outside its piece");
    windows.resize(size_t(end), {first, end - first});
  }
  require(int(windows.size()) == given.row_count, "the attention windows do not cover their piece");
  return windows;
}

}  // namespace

bool EncoderInputs::operator==(const EncoderInputs& other) const {
  const auto fields = [](const EncoderInputs& of) {
    return std::tie(of.stage_merges, of.patch_size, of.merge_factor, of.position_count, of.has_class_token, of.has_rope,
                    of.rows_at_once);
  };
  return fields(*this) == fields(other);
}

Piece::Piece(const lb_piece& given, const EncoderInputs& encoder, const Config& config)
    : patch_bytes(3 * size_t(encoder.patch_size) * encoder.patch_size), merge_factor(encoder.merge_factor) {
  require(given.patches && given.row_count > 0 && given.row_count <= config.max_piece_rows,
          "a piece has no rows, or more than the encoder was made for");
  const size_t rows = size_t(given.row_count);
  pixels = cut_patches(given, encoder);
  patches.assign(given.patches, given.patches + rows);
  if (encoder.position_count > 0) {
    positions_per_row = given.positions_per_row;
    require(within(positions_per_row - 1, kMaxPositionsPerRow), "a row's learned positions are not between 1 and 16");
    position_ids = copy_indices(given.position_ids, rows * positions_per_row, encoder.position_count,
                                "a learned position is missing, or outside its table");
    position_weights.assign(position_ids.size(), 1);
    if (given.position_weights) std::copy_n(given.position_weights, position_ids.size(), position_weights.begin());
  }
  if (encoder.has_rope) {
    rope_positions = copy_indices(given.rope_positions, 2 * rows, kMaxWidth, "a rope position is missing or negative");
  }
  windows = list_windows(given);
  require(given.slot_count > 0 && given.slot_count <= given.row_count &&
              given.merged_row_count == int64_t{given.slot_count} * merge_factor,
          "a piece does not have one slot for each output row");
  merged_rows = copy_indices(given.merged_rows, size_t(given.merged_row_count), given.row_count,
                             "a merged row is outside its piece");
  slots =
      copy_indices(given.slots, size_t(given.slot_count), config.encoder_slots, "a slot is outside the encoder cache");
}

void EncoderProgress::advance(const lb_encoder_work& work, const EncoderInputs& encoder, const Config& config,
                              std::vector<EncoderRun>& runs) {
  require(!encoder.stage_merges.empty(), "the model has no encoder");
  if (work.from == 0) {
    require(work.piece, "encoder work starts without a piece");
    piece_ = std::make_shared<Piece>(*work.piece, encoder, config);
    slices_done_ = 0;
  }
  require(piece_ && work.from == slices_done_ && work.to > work.from,
          "encoder work is empty, or does not continue where the last ended");
  int first_slice = 0;
  for (int stage = 0; stage < int(encoder.stage_merges.size()); ++stage) {
    const bool merges = encoder.stage_merges[size_t(stage)];
    const int rows = merges ? int(piece_->slots.size()) : piece_->row_count(), slices = ceil_div(rows, kSliceRows);
    const auto row_at = [&](int slice) {
      return std::min(std::clamp(slice - first_slice, 0, slices) * kSliceRows, rows);
    };
    for (int row = row_at(work.from), end = row_at(work.to); row < end; row += encoder.rows_at_once) {
      runs.push_back({piece_, stage, merges, {row, std::min(encoder.rows_at_once, end - row)}});
    }
    first_slice += slices;
  }
  require(work.to <= first_slice, "encoder work goes past its piece's last slice");
  slices_done_ = work.to;
  if (slices_done_ == first_slice) piece_.reset();
}

std::vector<EncoderRun> make_warm_up_runs(const EncoderInputs& encoder, const Config& config) {
  const int size = encoder.patch_size, factor = encoder.merge_factor;
  const std::vector<uint8_t> pixels(3 * size_t(size) * size);
  const std::vector<int32_t> indices(size_t(factor) + 1);
  const int32_t* zeros = indices.data();
  const lb_piece piece{pixels.data(), zeros, zeros, nullptr, zeros, nullptr, zeros, zeros,
                       size,          size,  1,     1,       0,     factor,  1};
  std::vector<EncoderRun> runs;
  EncoderProgress().advance({&piece, 0, int(encoder.stage_merges.size())}, encoder, config, runs);
  return runs;
}

}  // namespace lb

#include "cpu/quantized_matrix.h"

#include "cpu/packing.h"

namespace lb::cpu {
namespace {

// The words of this many rows fill a cache line.
constexpr int kRowsPerTask = 16;

static_assert(sizeof(QuantizedMatrix::GroupScales) == QuantizedMatrix::kLineBytes);

size_t values_bytes(const MatrixSpec& spec) {
  const int columns = spec.columns;
  const int lines =
      spec.format == LB_INT8 ? round_up(columns, kRunColumns) / 4 : columns / 8 + columns / spec.group_size;
  return size_t(lines) * QuantizedMatrix::kLineBytes;
}

// Moves four nibbles to the low halves of four bytes.
uint32_t spread(uint32_t nibbles) {
  const uint32_t pairs = (nibbles | nibbles << 8) & 0x00ff00ff;
  return (pairs | pairs << 4) & 0x0f0f0f0f;
}

}  // namespace

QuantizedMatrix::QuantizedMatrix(const MatrixSpec& spec, Workspace& workspace)
    : Matrix(spec, values_bytes(spec), workspace) {}

void QuantizedMatrix::write(const lb_slab& slab, const void* data) {
  pack<uint32_t>(slab, data, [](uint32_t* words, const float* values, int count) {
    const float scale = round_to_int8(values, count, reinterpret_cast<int8_t*>(words));
    for (int at = 0; at < count / 4; ++at) words[at] ^= 0x01010101u * kByteOffset;
    return scale;
  });
}

void QuantizedMatrix::write_codes(const Int4Rows& band) {
  if (band.order) order_.assign(band.order, band.order + columns());
  const int group_words = spec_.group_size / 8, groups = columns() / 8 / group_words;
  for_each_row<kRowsPerTask>(workspace_.pool, band.rows, [&](int row) {
    const Place place = place_of(band.first_row + row);
    // The row's own scale keeps its groups' within the range of an f16.
    const float row_scale = scale_for_f16(band.scales + size_t(row) * band.group_stride, groups);
    scales(place.panel)[place.lane] = row_scale;
    char* line = panel<char>(place.panel);
    for (int group = 0; group < groups; ++group, line += kLineBytes) {
      auto& header = *reinterpret_cast<GroupScales*>(line);
      header.scales[place.lane] = narrow(band.scale(row, group) / row_scale);
      header.zeros[place.lane] = narrow(float(band.zero(row, group)));
      for (int at = 0; at < group_words; ++at) {
        const uint32_t word = band.word(row, group * group_words + at);
        line += kLineBytes;
        store_as(line + 4 * place.lane, spread(word & 0xffff) | spread(word >> 16) << 4);
      }
    }
  });
}

void QuantizedMatrix::add_row_to(float* out, int row) const {
  const Place place = place_of(row);
  const float scale = scales(place.panel)[place.lane];
  const uint8_t* codes = panel<uint8_t>(place.panel) + 4 * place.lane;
  for (size_t column = 0; column < size_t(columns()); ++column) {
    out[column] += float(int8_t(codes[column / 4 * kLineBytes + column % 4] ^ kByteOffset)) * scale;
  }
}

}  // namespace lb::cpu

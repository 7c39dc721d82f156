#include "cpu/short_matrix.h"

#include "cpu/packing.h"

#ifdef LB_MULTIPLIES_SHORTS

namespace lb::cpu {
namespace {

// Gives the scale that the codes are multiples of, which is NaN if a value is not finite. Overwrites `values`.
float round_row(uint32_t* pairs, float* values, int count) {
  // Squares of the largest and smallest weights there can be would not fit a float.
  const float unit = scale_for_f16(values, count);
  for (int at = 0; at < count; ++at) values[at] *= 1 / unit;
  float step = std::max(largest_magnitude(values, count), 1.0f) / ShortMatrix::kLargestCode;
  for (int first = 0; first < count; first += ShortMatrix::kRunColumns) {
    const float length = length_of(values + first, std::min(ShortMatrix::kRunColumns, count - first));
    step = std::max(step, length / ShortMatrix::kWeightLength);
  }
  round_to_shorts(reinterpret_cast<int16_t*>(pairs), values, count, 1 / step);
  return unit * step;
}

}  // namespace

ShortMatrix::ShortMatrix(int rows, int columns, Epilogue epilogue, Workshop& workshop)
    : Matrix(rows, columns, epilogue, size_t(round_up(columns, kColumnUnit) / 2) * kLineBytes, workshop) {}

void ShortMatrix::write(const lb_slab& slab, const void* data) { pack<uint32_t>(slab, data, round_row); }

void ShortMatrix::add_row_to(float* out, int row) const {
  const Place place = place_of(row);
  const float scale = scales(place.panel)[place.lane];
  const char* codes = panel<char>(place.panel) + 4 * place.lane;
  for (size_t column = 0; column < size_t(columns()); ++column) {
    out[column] += float(load_as<int16_t>(codes + column / 2 * kLineBytes + column % 2 * 2)) * scale;
  }
}

}  // namespace lb::cpu

#endif

#include "cpu/int16_matrix.h"

#include "cpu/packing.h"

#ifdef LB_INT16_GEMM

namespace lb::cpu {
namespace {

// Returns the row's scale, which is NaN if a value is not finite. Overwrites `values`.
float round_row(uint32_t* pairs, float* values, int count) {
  // Squares of the largest and smallest weights there can be would not fit a float.
  const float unit = scale_for_f16(values, count);
  for (int at = 0; at < count; ++at) values[at] *= 1 / unit;
  float step = std::max(largest_magnitude(values, count), 1.0f) / Int16Matrix::kLargestCode;
  for (int first = 0; first < count; first += Int16Matrix::kRunColumns) {
    const float length = length_of(values + first, std::min(Int16Matrix::kRunColumns, count - first));
    step = std::max(step, length / Int16Matrix::kWeightLength);
  }
  round_to_int16(reinterpret_cast<int16_t*>(pairs), values, count, 1 / step);
  return unit * step;
}

}  // namespace

Int16Matrix::Int16Matrix(const MatrixSpec& spec, Workspace& workspace)
    : Matrix(spec, size_t(round_up(spec.columns, kColumnUnit) / 2) * kLineBytes, workspace) {}

void Int16Matrix::write(const lb_slab& slab, const void* data) { pack<uint32_t>(slab, data, round_row); }

void Int16Matrix::add_row_to(float* out, int row) const {
  const Place place = place_of(row);
  const float scale = scales(place.panel)[place.lane];
  const char* codes = panel<char>(place.panel) + 4 * place.lane;
  for (size_t column = 0; column < size_t(columns()); ++column) {
    out[column] += float(load_as<int16_t>(codes + column / 2 * kLineBytes + column % 2 * 2)) * scale;
  }
}

}  // namespace lb::cpu

#endif

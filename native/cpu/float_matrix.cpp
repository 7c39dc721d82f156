#include "cpu/float_matrix.h"

#include "cpu/packing.h"

namespace lb::cpu {

FloatMatrix::FloatMatrix(const MatrixSpec& spec, Workspace& workspace)
    : Matrix(spec, size_t(spec.columns) * kPanelWidth * (spec.format == LB_F32 ? sizeof(float) : sizeof(F16)),
             workspace) {}

void FloatMatrix::write(const lb_slab& slab, const void* data) {
  with_stored_type([&](auto type) {
    pack<decltype(type)>(slab, data, [&](auto* stored, const float* values, int count) {
      const float scale = spec_.format == LB_F32 ? 1 : scale_for_f16(values, count);
      for (int at = 0; at < count; at += kLanes) store(stored + at, load(values + at) * (1 / scale));
      return scale;
    });
  });
}

void FloatMatrix::add_row_to(float* out, int row) const {
  const Place place = place_of(row);
  const float scale = scales(place.panel)[place.lane];
  with_stored_type([&](auto type) {
    const auto* values = panel<decltype(type)>(place.panel) + place.lane;
    for (int column = 0; column < columns(); ++column)
      out[column] += widen(values[size_t(column) * kPanelWidth]) * scale;
  });
}

}  // namespace lb::cpu

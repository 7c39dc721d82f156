#include "cpu/float_matrix.h"

#include "model/quantization.h"

namespace lb::cpu {
namespace {

constexpr int kRowsPerTask = 16;

}  // namespace

FloatMatrix::FloatMatrix(int rows, int columns, Epilogue epilogue, Workshop& workshop)
    : Matrix(rows, columns, epilogue,
             size_t(columns) * kPanelWidth *
                 with_type(workshop.config.weight_format, [](auto type) { return sizeof type; }),
             workshop),
      wide_(workshop.config.weight_format == LB_F32) {}

void FloatMatrix::write(const lb_slab& slab, const void* data) {
  with_stored_type([&](auto stored) { pack<decltype(stored)>(slab, data); });
}

template <class Stored>
void FloatMatrix::pack(const lb_slab& slab, const void* data) {
  const size_t padded = size_t(round_up(columns(), kLanes));
  const size_t threads = size_t(workshop_.pool.size());
  const std::unique_ptr<float[]> all_widened(new float[threads * padded]());
  const std::unique_ptr<Stored[]> all_narrowed(new Stored[threads * padded * kRowsPerTask]);
  workshop_.pool.run(ceil_div(slab.rows, kRowsPerTask), [&](int task, int thread) {
    float* widened = &all_widened[size_t(thread) * padded];
    Stored* narrowed = &all_narrowed[size_t(thread) * padded * kRowsPerTask];
    const int first = task * kRowsPerTask, count = std::min(kRowsPerTask, slab.rows - first);
    Stored* lanes[kRowsPerTask];
    for (int row = 0; row < count; ++row) {
      read_row(slab, data, first + row, widened);
      const float scale = wide_ ? 1 : scale_for_f16(widened, columns());
      for (size_t at = 0; at < padded; at += kLanes)
        store(narrowed + row * padded + at, load(widened + at) * (1 / scale));
      const Place place = place_of(slab.first_row + first + row);
      scales(place.panel)[place.lane] = scale;
      lanes[row] = panel<Stored>(place.panel) + place.lane;
    }
    // A few columns at a time keeps both sides of the transposition in the first cache.
    for (size_t start = 0; start < size_t(columns()); start += 64) {
      const size_t end = std::min(start + 64, size_t(columns()));
      for (int row = 0; row < count; ++row) {
        const Stored* from = narrowed + row * padded;
        Stored* to = lanes[row];
#pragma GCC unroll 8
        for (size_t column = start; column < end; ++column) to[column * kPanelWidth] = from[column];
      }
    }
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

#include "cpu/float_matrix.h"

#include <algorithm>

namespace lb::cpu {
namespace {

constexpr int kRowsPerTask = 16;

template <class Source>
void widen_values(float* to, const Source* from, size_t step, int count) {
  int at = 0;
  if (step == 1) {
    if constexpr (std::is_same_v<Source, F16>) {
      for (; at + kLanes <= count; at += kLanes) store(to + at, load(from + at));
    }
    for (; at < count; ++at) to[at] = widen(from[at]);
  }
  for (; at < count; ++at) to[at] = widen(from[size_t(at) * step]);
}

}  // namespace

FloatMatrix::FloatMatrix(int rows, int columns, Epilogue epilogue, Workshop& workshop)
    : Matrix(rows, columns, epilogue,
             size_t(columns) * kPanelWidth *
                 with_type(workshop.config.weight_format, [](auto type) { return sizeof type; }),
             workshop),
      wide_(workshop.config.weight_format == LB_F32) {}

void FloatMatrix::write(const lb_slab& slab, const void* data) {
  with_stored_type([&](auto stored) {
    with_type(slab.format,
              [&](auto source) { pack<decltype(stored)>(slab, static_cast<const decltype(source)*>(data)); });
  });
}

template <class Stored, class Source>
void FloatMatrix::pack(const lb_slab& slab, const Source* source) {
  const size_t row_step = slab.transposed ? 1 : size_t(columns()),
               column_step = slab.transposed ? size_t(slab.rows) : 1;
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
      widen_values(widened, source + size_t(first + row) * row_step, column_step, columns());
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

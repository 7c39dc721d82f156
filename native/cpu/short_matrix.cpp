#include "cpu/short_matrix.h"

#ifdef LB_MULTIPLIES_SHORTS

namespace lb::cpu {
namespace {

// Their pairs fill a cache line.
constexpr int kRowsPerTask = 16;

// Gives the scale that the codes are multiples of, which is NaN if a value is not finite. Overwrites `values`.
float round_row(int16_t* codes, float* values, int count) {
  // Squares of the largest and smallest weights there can be would not fit a float.
  const float unit = scale_for_f16(values, count);
  for (int at = 0; at < count; ++at) values[at] *= 1 / unit;
  float step = std::max(largest_magnitude(values, count), 1.0f) / ShortMatrix::kLargestCode;
  for (int first = 0; first < count; first += ShortMatrix::kRunColumns) {
    const float length = length_of(values + first, std::min(ShortMatrix::kRunColumns, count - first));
    step = std::max(step, length / ShortMatrix::kWeightLength);
  }
  round_to_shorts(codes, values, count, 1 / step);
  return unit * step;
}

}  // namespace

ShortMatrix::ShortMatrix(int rows, int columns, Epilogue epilogue, Workshop& workshop)
    : Matrix(rows, columns, epilogue, size_t(round_up(columns, kColumnUnit) / 2) * kLineBytes, workshop) {}

void ShortMatrix::write(const lb_slab& slab, const void* data) {
  const size_t padded = size_t(padded_columns()), threads = size_t(workshop_.pool.size());
  std::vector<float> all_widened(threads * padded);
  std::vector<int16_t> all_codes(threads * padded * kRowsPerTask);
  workshop_.pool.run(ceil_div(slab.rows, kRowsPerTask), [&](int task, int thread) {
    float* widened = &all_widened[size_t(thread) * padded];
    int16_t* codes = &all_codes[size_t(thread) * padded * kRowsPerTask];
    const int first = task * kRowsPerTask, count = std::min(kRowsPerTask, slab.rows - first);
    uint32_t* lanes[kRowsPerTask];
    for (int row = 0; row < count; ++row) {
      std::fill(widened + columns(), widened + padded, 0.0f);
      read_row(slab, data, first + row, widened);
      const Place place = place_of(slab.first_row + first + row);
      scales(place.panel)[place.lane] = round_row(codes + row * padded, widened, int(padded));
      lanes[row] = panel<uint32_t>(place.panel) + place.lane;
    }
    // A few columns at a time keeps both sides of the transposition in the first cache.
    for (size_t start = 0; start < padded / 2; start += kColumnUnit / 2) {
      for (int row = 0; row < count; ++row) {
        LB_UNROLL
        for (size_t pair = start; pair < start + kColumnUnit / 2; ++pair) {
          lanes[row][pair * kPanelWidth] = load_as<uint32_t>(codes + row * padded + 2 * pair);
        }
      }
    }
  });
}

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

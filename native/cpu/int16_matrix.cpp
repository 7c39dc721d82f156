#include "cpu/int16_matrix.h"

#include <array>

#include "cpu/packing.h"

namespace lb::cpu {
namespace {

// A column is scaled up until one of its weights is this large, which is about a quarter of its row's largest.
constexpr float kLargeEnough = 0x1p13f;
constexpr float kLargestGain = 0x1p20f;

// A line of pairs takes this many vectors of floats, in which even and odd columns alternate.
constexpr int kPairVectors = 2 * kTileVectors;

LB_INLINE Vec splat_pair(const float* two) {
  using Pairs = int64_t __attribute__((vector_size(4 * kLanes)));
  return (Vec)(load_as<int64_t>(two) + Pairs{});
}

// The byte of an Fp8Matrix's word that holds a column.
constexpr int byte_of(int column) { return column % 2 * 2 + column % 4 / 2; }

// The E4M3 value in a byte of each word.
LB_INLINE Vec widen_e4m3(Words words, int byte) {
  const Words code = words >> 8 * byte, size = code & 0x7f;
  const Vec normal = (Vec)((size << 20) + (120u << 23));
  // A subnormal has no implied one, and the exponent of the smallest normal.
  return (Vec)((Words)min(normal, fma(normal, splat(2), splat(-0x1p-6f))) | (code & 0x80) << 24);
}

// Recodes values below 2048 that have four significant bits, as the low byte of each word.
LB_INLINE Words recode(Vec values) {
  const Bits doubled_shift = ((Bits)max(magnitude(values), splat(8)) >> 23) - (127 + 3);
  const Vec divided = fma(values, (Vec)((127 - (doubled_shift & 6)) << 23), splat(kIntegerRounder));
  return ((Words)divided << 2 | (Words)doubled_shift >> 1) & 0xff;
}

int fp8_run_columns(const MatrixSpec& spec) { return spec.group_size ? spec.group_size : Fp8Matrix::kRunColumns; }

size_t fp8_values_bytes(const MatrixSpec& spec) {
  return size_t(round_up(spec.columns, Fp8Matrix::kColumnUnit) / Fp8Matrix::kLineColumns) * Fp8Matrix::kLineBytes +
         size_t(ceil_div(spec.columns, fp8_run_columns(spec))) * Fp8Matrix::kScaleBytes;
}

}  // namespace

std::vector<float> SmoothedMatrix::choose_gains() const {
  // Rows far smaller than most are noise, as an unused token's is, and count for less.
  std::vector<float> row_scales;
  for (int index = 0; index < panel_count(); ++index) {
    std::copy_if(scales(index), scales(index) + kPanelWidth, std::back_inserter(row_scales),
                 [](float scale) { return scale > 0x1p-126f; });
  }
  std::vector<float> gains(size_t(round_up(columns(), kColumnPadding)), 1);
  if (row_scales.empty()) return gains;
  const auto median = row_scales.begin() + row_scales.size() / 2;
  std::nth_element(row_scales.begin(), median, row_scales.end());
  const Vec per_scale = splat(16 / *median);

  workspace_.pool.run(padded_columns() / kColumnUnit, [&](int task, int) {
    const int first = task * kColumnUnit, count = std::min(kColumnUnit, columns() - first);
    float sizes[kColumnUnit][kPanelWidth], largest[kColumnUnit] = {};
    // Nearly always, the first panel shows that no column is small.
    for (int index = 0; index < panel_count() && *std::min_element(largest, largest + count) < kLargeEnough; ++index) {
      read_sizes(index, first, sizes);
      for (int column = 0; column < count; ++column) {
        for (int lane = 0; lane < kPanelWidth && largest[column] < kLargeEnough; lane += kLanes) {
          const Vec share = min(splat(1), load(scales(index) + lane) * per_scale);
          largest[column] = std::max(largest[column], max_lane(load(sizes[column] + lane) * share));
        }
      }
    }
    for (int column = 0; column < count; ++column) {
      float& gain = gains[size_t(first + column)];
      while (gain < kLargestGain && largest[column] * gain < kLargeEnough) gain *= 2;
    }
  });
  return gains;
}

void SmoothedMatrix::count_written(int rows) {
  unwritten_rows_ -= rows;
  if (unwritten_rows_ > 0) return;
  const std::vector<float> gains = choose_gains();
  workspace_.pool.run(panel_count(), [&](int index, int) { round_panel(index, gains.data()); });
  if (*std::max_element(gains.begin(), gains.end()) == 1) return;
  for (float gain : gains) column_scales_.push_back(1 / gain);
}

Int16Matrix::Int16Matrix(const MatrixSpec& spec, Workspace& workspace)
    : SmoothedMatrix(spec, size_t(round_up(spec.columns, kColumnUnit) / 2) * kLineBytes, workspace) {
  if (!kUsesWinograd) return;
  const size_t count = size_t(panel_count()) * size_t(ceil_div(spec.columns, kRunColumns));
  corrections_ = reinterpret_cast<WeightCorrections*>(workspace.arena.allocate(count * sizeof(WeightCorrections)));
}

void Int16Matrix::write(const lb_slab& slab, const void* data) {
  pack<uint32_t>(slab, data, [](uint32_t* pairs, const float* values, int count) {
    const float scale = scale_for_f16(values, count);
    for (int at = 0; at < count; at += kLanes)
      store(reinterpret_cast<F16*>(pairs) + at, load(values + at) * (1 / scale));
    return scale;
  });
  count_written(slab.rows);
}

void Int16Matrix::read_sizes(int index, int first_column, float (&sizes)[kColumnUnit][kPanelWidth]) const {
  const F16* line = panel<F16>(index) + size_t(first_column) * kPanelWidth;
  for (int column = 0; column < kColumnUnit; column += 2, line += 2 * kPanelWidth) {
    float pairs[2 * kPanelWidth];
    for (int at = 0; at < 2 * kPanelWidth; at += kLanes) store(pairs + at, magnitude(load(line + at)));
    for (int lane = 0; lane < kPanelWidth; ++lane) {
      sizes[column][lane] = pairs[2 * lane];
      sizes[column + 1][lane] = pairs[2 * lane + 1];
    }
  }
}

void Int16Matrix::round_panel(int index, const float* gains) {
  const auto at = [first = panel<F16>(index)](int column, int vector) {
    return first + size_t(column) * kPanelWidth + vector * kLanes;
  };
  float steps[kPanelWidth], factors[2 * kPanelWidth];
  std::fill_n(steps, kPanelWidth, 1 / kLargestWeight);
  for (int first = 0; first < padded_columns(); first += kRunColumns) {
    Vec largest[kPairVectors] = {}, squares[kPairVectors] = {};
    for (int column = first; column < std::min(first + kRunColumns, padded_columns()); column += 2) {
      prefetch<kLineBytes>(at(column + kRunColumns / 2, 0));
      const Vec gain = splat_pair(gains + column);
      LB_UNROLL
      for (int vector = 0; vector < kPairVectors; ++vector) {
        const Vec size = magnitude(load(at(column, vector))) * gain;
        largest[vector] = max(largest[vector], size);
        squares[vector] = fma(size, size, squares[vector]);
      }
    }
    const auto tops = bit_cast<std::array<float, 2 * kPanelWidth>>(largest);
    const auto sums = bit_cast<std::array<float, 2 * kPanelWidth>>(squares);
    for (int lane = 0; lane < kPanelWidth; ++lane) {
      const float top = std::max(tops[2 * lane], tops[2 * lane + 1]);
      const float length = std::sqrt(sums[2 * lane] + sums[2 * lane + 1]);
      steps[lane] = std::max(steps[lane], std::max(top * (1 / kLargestWeight), length * (1 / kWeightLength)));
    }
  }
  for (int lane = 0; lane < kPanelWidth; ++lane) {
    factors[2 * lane] = factors[2 * lane + 1] = 1 / steps[lane];
    scales(index)[lane] *= steps[lane];
  }
  for (int column = 0, end = padded_columns(); column < end; column += 2) {
    const Vec gain = splat_pair(gains + column);
    LB_UNROLL
    for (int vector = 0; vector < kPairVectors; ++vector)
      store_as_int16(at(column, vector), load(at(column, vector)) * gain, load(factors + vector * kLanes));
  }
  for (int run = 0, left = padded_columns(); kUsesWinograd && left > 0; ++run, left -= kRunColumns)
    corrections_of(index, run)->compute(lines_of(index, run), std::min(left, kRunColumns));
}

void Int16Matrix::add_row_to(float* out, int row) const {
  const Place place = place_of(row);
  const float scale = scales(place.panel)[place.lane];
  const char* codes = panel<char>(place.panel) + 4 * place.lane;
  for (size_t column = 0; column < size_t(columns()); ++column) {
    const float value = float(load_as<int16_t>(codes + column / 2 * kLineBytes + column % 2 * 2)) * scale;
    out[column] += column_scales().empty() ? value : value * column_scales()[column];
  }
}

void Int16Matrix::add_column(float* sums, int index, int column, float input) const {
  const char* line = panel<char>(index) + size_t(column / 2) * kLineBytes;
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
    const Vec weights = signed_field<16>(load_as<Bits>(line + 4 * lane), column % 2);
    store(sums + lane, fma(weights, splat(input), load(sums + lane)));
  }
}

Fp8Matrix::Fp8Matrix(const MatrixSpec& spec, Workspace& workspace)
    : SmoothedMatrix(spec, fp8_values_bytes(spec), workspace), run_columns_(fp8_run_columns(spec)) {}

// Until its panel is rounded, a run's scale is kept this much smaller. Tiny codes would otherwise put it beyond f16.
constexpr float kScaleHeadroom = 0x1p9f;

void Fp8Matrix::write_codes(const QuantizedRows& band) {
  const int count = columns(), runs = ceil_div(count, run_columns_);
  for_each_row<kRowsPerLine>(workspace_.pool, band.rows, [&](int row) {
    const Place place = place_of(band.first_row + row);
    const uint8_t* codes = band.codes_of(row);
    const auto scale_of = [&](int run) { return band.scale(row, spec_.group_size ? run : 0); };
    float largest = 0;
    for (int run = 0; run < runs; ++run) {
      const int first = run * run_columns_, end = std::min(count, first + run_columns_);
      uint8_t top = 0;
      for (int at = first; at < end; ++at) top = std::max<uint8_t>(top, codes[at] & 0x7f);
      largest = std::max(largest, widen(E4M3{top}) * std::fabs(scale_of(run)));
      char* word = lines_of(place.panel, run) + 4 * place.lane;
      for (int at = first; at < end; at += kLineColumns, word += kLineBytes) {
        uint32_t four = 0;
        end - at < kLineColumns ? std::memcpy(&four, codes + at, size_t(end - at)) : std::memcpy(&four, codes + at, 4);
        store_as(word, (four & 0xff0000ff) | (four & 0xff00) << 8 | (four >> 8 & 0xff00));
      }
    }
    // With one scale for the row, the runs' are powers of two, which f16 holds exactly.
    const float shared = spec_.group_size || scale_of(0) == 0 ? 1 : scale_of(0);
    largest /= std::fabs(shared);
    const float unit = scale_for_f16(&largest, 1);
    scales(place.panel)[place.lane] = unit * shared * band.tensor_scale;
    for (int run = 0; run < runs; ++run)
      scales_of(place.panel, run)[place.lane] = narrow(scale_of(run) / shared / unit / kScaleHeadroom);
  });
  count_written(band.rows);
}

void Fp8Matrix::read_sizes(int index, int first_column, float (&sizes)[kColumnUnit][kPanelWidth]) const {
  const F16* run_scales = scales_of(index, first_column / run_columns_);
  const char* lines = line_of(index, first_column);
  for (int column = 0; column < kColumnUnit; ++column) {
    for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
      const Vec values = widen_e4m3(load_as<Words>(lines + column / 4 * kLineBytes + 4 * lane), byte_of(column));
      store(sizes[column] + lane, magnitude(values * load(run_scales + lane) * kScaleHeadroom));
    }
  }
}

void Fp8Matrix::round_panel(int index, const float* gains) {
  // Each run's scales, until their largest is known.
  const int runs = ceil_div(columns(), run_columns_);
  std::vector<float> steps(size_t(runs) * kPanelWidth);
  float largest_steps[kPanelWidth] = {};
  for (int run = 0; run < runs; ++run) {
    const int first = run * run_columns_, count = std::min(run_columns_, padded_columns() - first);
    for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
      char* lines = lines_of(index, run) + 4 * lane;
      Vec values[kRunColumns], largest = splat(0x1p-9f);
      for (int column = 0; column < count; column += kLineColumns) {
        const Words words = load_as<Words>(lines + column / 4 * kLineBytes);
        Vec* four = values + column;
        LB_UNROLL
        for (int at = 0; at < 4; ++at) four[at] = widen_e4m3(words, byte_of(at)) * gains[first + column + at];
        largest =
            max(largest, max(max(magnitude(four[0]), magnitude(four[1])), max(magnitude(four[2]), magnitude(four[3]))));
      }
      const Vec step = (Vec)((Bits)largest & 0x7f800000) * 0x1p-10f, factor = splat(1) / step;
      for (int column = 0; column < count; column += kLineColumns) {
        Words words{};
        LB_UNROLL
        for (int at = 0; at < 4; ++at) words |= recode(values[column + at] * factor) << 8 * byte_of(at);
        store_as(lines + column / 4 * kLineBytes, words);
      }
      // `decode` gives four times the value.
      const Vec scale = step * load(scales_of(index, run) + lane) * (kScaleHeadroom / 4);
      store(&steps[size_t(run) * kPanelWidth + lane], scale);
      store(largest_steps + lane, max(load(largest_steps + lane), magnitude(scale)));
    }
  }
  for (int lane = 0; lane < kPanelWidth; ++lane) {
    const float unit = scale_for_f16(largest_steps + lane, 1);
    scales(index)[lane] *= unit;
    for (int run = 0; run < runs; ++run)
      scales_of(index, run)[lane] = narrow(steps[size_t(run) * kPanelWidth + lane] / unit);
  }
}

void Fp8Matrix::add_column(float* sums, int index, int column, float input) const {
  const F16* run_scales = scales_of(index, column / run_columns_);
  const char* line = line_of(index, column);
  for (int lane = 0; lane < kPanelWidth; lane += kLanes) {
    const Bits words = load_as<Bits>(line + 4 * lane);
    const Vec weights = signed_field<16>(column % 4 < 2 ? decode<0>(words) : decode<1>(words), column % 2);
    store(sums + lane, fma(weights * load(run_scales + lane), splat(input), load(sums + lane)));
  }
}

}  // namespace lb::cpu

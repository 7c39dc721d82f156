// Pillow's separable resize in fixed point. Models were trained on its output, and libvips' differs by several levels.
#include <algorithm>
#include <cmath>
#include <memory>
#include <new>
#include <vector>

#include "llmbench_image.h"

namespace {

constexpr int kFractionBits = 22;
// The pixels that are summed side by side.
constexpr int kBand = 16;

double sinc(double x) { return x == 0 ? 1 : std::sin(x * M_PI) / (x * M_PI); }

// `x` is a distance, from 0 to below the filter's support.
double filter_weight(int filter, double x) {
  constexpr double a = -0.5;
  if (filter == LB_BILINEAR) return 1 - x;
  if (filter == LB_LANCZOS) return sinc(x) * sinc(x / 3);
  return x < 1 ? ((a + 2) * x - (a + 3)) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * a;
}

// An output is the weighted sum of the inputs from `first`.
struct Taps {
  int first;
  std::vector<int32_t> weights;

  int end() const { return first + int(weights.size()); }
};

std::vector<Taps> compute_taps(const lb_resize_axis& axis, int filter) {
  const double support = filter == LB_BILINEAR ? 1 : filter == LB_BICUBIC ? 2 : 3;
  const double scale = double(axis.from) / axis.to, stretch = std::max(scale, 1.0), reach = support * stretch;
  std::vector<Taps> outputs;
  std::vector<double> exact;
  for (int at = axis.first; at < axis.first + axis.count; ++at) {
    const double centre = (at + 0.5) * scale;
    const int first = std::max(int(centre - reach + 0.5), 0), end = std::min(int(centre + reach + 0.5), axis.from);
    double total = 0;
    exact.clear();
    for (int input = first; input < end; ++input) {
      const double distance = std::abs((input - centre + 0.5) * (1 / stretch));
      total += exact.emplace_back(distance < support ? filter_weight(filter, distance) : 0);
    }
    Taps& taps = outputs.emplace_back(Taps{first, std::vector<int32_t>(exact.size())});
    std::transform(exact.begin(), exact.end(), taps.weights.begin(), [&](double weight) {
      return int32_t(weight / total * (1 << kFractionBits) + (weight < 0 ? -0.5 : 0.5));
    });
  }
  return outputs;
}

// Computes adjacent pixels whose inputs lie `stride` pixels apart. The compiler vectorizes it.
template <int Pixels>
void convolve(uint32_t* out, const uint32_t* in, size_t stride, const std::vector<int32_t>& weights) {
  int32_t sums[4 * Pixels];
  std::fill_n(sums, 4 * Pixels, 1 << (kFractionBits - 1));
  for (size_t tap = 0; tap < weights.size(); ++tap) {
    const uint32_t* line = in + tap * stride;
    for (int channel = 0; channel < 4; ++channel) {
      for (int at = 0; at < Pixels; ++at) {
        sums[channel * Pixels + at] += int32_t(line[at] >> 8 * channel & 255) * weights[tap];
      }
    }
  }
  for (int at = 0; at < Pixels; ++at) {
    uint32_t pixel = 0;
    for (int channel = 0; channel < 4; ++channel) {
      pixel |= uint32_t(std::clamp(sums[channel * Pixels + at] >> kFractionBits, 0, 255)) << 8 * channel;
    }
    out[at] = pixel;
  }
}

// A part of an image. `pixels` is at its `left` and `top`.
struct Window {
  const uint32_t* pixels;
  size_t stride;
  int left, top, width, height;

  const uint32_t* row(int y) const { return pixels + size_t(y) * stride; }
};

void resample_down(uint32_t* out, const Window& in, const std::vector<Taps>& outputs) {
  for (const Taps& taps : outputs) {
    const uint32_t* first = in.row(taps.first - in.top);
    int x = 0;
    for (; x + kBand <= in.width; x += kBand) convolve<kBand>(out + x, first + x, in.stride, taps.weights);
    for (; x < in.width; ++x) convolve<1>(out + x, first + x, in.stride, taps.weights);
    out += in.width;
  }
}

// Each band of rows is transposed, so that its pixels too are summed side by side.
void resample_across(uint32_t* out, const Window& in, const std::vector<Taps>& outputs) {
  std::vector<uint32_t> band(size_t(in.width) * kBand);
  for (int top = 0; top < in.height; top += kBand) {
    const int rows = std::min(kBand, in.height - top);
    for (int y = 0; y < rows; ++y) {
      for (int x = 0; x < in.width; ++x) band[size_t(x) * kBand + y] = in.row(top + y)[x];
    }
    for (size_t x = 0; x < outputs.size(); ++x) {
      uint32_t column[kBand];
      convolve<kBand>(column, &band[size_t(outputs[x].first - in.left) * kBand], kBand, outputs[x].weights);
      for (int y = 0; y < rows; ++y) out[size_t(top + y) * outputs.size() + x] = column[y];
    }
  }
}

bool is_valid(const lb_resize_axis& axis) {
  return axis.from > 0 && axis.first >= 0 && axis.count > 0 && axis.to >= axis.count &&
         axis.first <= axis.to - axis.count;
}

bool is_unchanged(const lb_resize_axis& axis) { return axis.from == axis.to && axis.count == axis.to; }

void resize(uint32_t* out, const uint32_t* pixels, const lb_resize_axis& across, const lb_resize_axis& down,
            int filter) {
  const std::vector<Taps> columns = compute_taps(across, filter), rows = compute_taps(down, filter);
  const int left = columns.front().first, top = rows.front().first;
  const size_t stride = size_t(across.from);
  const Window in{pixels + top * stride + left, stride, left, top, columns.back().end() - left,
                  rows.back().end() - top};
  if (is_unchanged(down)) return resample_across(out, in, columns);
  if (is_unchanged(across)) return resample_down(out, in, rows);

  // Each pass rounds to 8 bits, so their order shows in the result.
  const bool is_down_first = down.from > down.to && down.from - down.to > 2 * int64_t{across.from - across.to};
  const int width = is_down_first ? in.width : across.count, height = is_down_first ? down.count : in.height;
  const std::unique_ptr<uint32_t[]> between(new uint32_t[size_t(width) * size_t(height)]);
  const Window middle{between.get(), size_t(width), left, top, width, height};
  if (is_down_first) {
    resample_down(between.get(), in, rows);
    resample_across(out, middle, columns);
  } else {
    resample_across(between.get(), in, columns);
    resample_down(out, middle, rows);
  }
}

}  // namespace

int32_t lb_resize(uint32_t* out, const uint32_t* in, lb_resize_axis across, lb_resize_axis down, int32_t filter) {
  if (!out || !in || !is_valid(across) || !is_valid(down) || filter < 0 || filter > LB_LANCZOS) return LB_BAD_ARGUMENT;
  try {
    resize(out, in, across, down, filter);
    return LB_OK;
  } catch (const std::bad_alloc&) {
    return LB_OUT_OF_MEMORY;
  }
}

#include "cpu/matmul.h"

#include <algorithm>
#include <cstdlib>

namespace lb::cpu {
namespace {

static int knob(const char* name, int fallback) { const char* v = getenv(name); return v ? atoi(v) : fallback; }
const int kAhead = knob("AHEAD", 1024), kBlockBytes = knob("BLOCK", 300) << 10, kMinBlockRows = knob("MINROWS", 48), kFar = knob("FAR", 1);

LB_INLINE Vec activate(Vec x, int activation) {
  // Both are x * sigmoid(something); tanh's GELU has 2 * sqrt(2 / pi) * (x + 0.044715 x^3).
  const Vec argument = activation == LB_SILU ? x : x * fma(x * x, splat(0.0713548163f), splat(1.59576912f));
  return x / (splat(1) + exp2(argument * splat(-kLog2E)));
}

struct Product {
  RowSpan out, in;
  const PackedMatrix& matrix;
  const float* bias;
  int activation;

  // Writes one panel's sums for some rows.
  void finish(const float* sums, size_t stride, int first_row, int rows, int panel) const {
    const int width = matrix.outputs_per_panel(), first = panel * width;
    const Epilogue epilogue = matrix.epilogue();
    for (int column = 0; column < width; column += kLanes) {
      const bool gated = epilogue == Epilogue::kGatedActivation;
      const Vec shift = bias ? load(bias + first + column) : Vec{};
      const Vec up_shift = bias && gated ? load(bias + matrix.outputs() + first + column) : Vec{};
      for (int row = 0; row < rows; ++row) {
        const float* sum = sums + size_t(row) * stride + column;
        Vec value = load(sum) + shift;
        if (epilogue != Epilogue::kNone) value = activate(value, activation);
        if (gated) value *= load(sum + width) + up_shift;
        store(out.row(first_row + row) + first + column, value);
      }
    }
  }

  // Few rows: memory is the limit, so several panels are read side by side.
  template <class T, int Rows, int Panels>
  __attribute__((noinline)) void stream(int panel, int spacing) const {
    Tile<Rows, Panels * kTileVectors> tile;
    tile.clear();
    const T* weights = matrix.panel<T>(panel);
    const size_t apart = matrix.panel_size() * size_t(spacing), stride = in.stride;
    const float* left = in.data;
    const int ahead = kAhead;
#pragma GCC unroll 2
    for (const float* end = left + matrix.columns(); left < end; ++left, weights += kPanelWidth) {
      LB_UNROLL
      for (int index = 0; index < Panels; ++index) {
        for (size_t line = 0; line < kPanelWidth * sizeof(T); line += kCacheLine) {
          __builtin_prefetch(reinterpret_cast<const char*>(weights + index * apart) + ahead + line);
        }
      }
      tile.add(left, stride, [&](int vector) {
        return load_panel_vector(weights + vector / kTileVectors * apart, vector % kTileVectors);
      });
    }
    alignas(kCacheLine) float sums[Rows * Panels * kPanelWidth];
    tile.store_to(sums, Panels * kPanelWidth);
    for (int index = 0; index < Panels; ++index) {
      finish(sums + index * kPanelWidth, Panels * kPanelWidth, 0, Rows, panel + index * spacing);
    }
  }

  template <class T, int Rows, bool Keep>
  __attribute__((noinline)) void tile(const T* weights, float* widened, int first_row, int panel, const char* ahead, size_t pace) const {
    Tile<Rows, kTileVectors> tile;
    tile.clear();
    const float* left = in.row(first_row);
    const size_t stride = in.stride;
    const auto step = [&](int k) __attribute__((always_inline)) {
      tile.add(left + k, stride, [&](int vector) {
        const Vec v = load_panel_vector(weights + k * kPanelWidth, vector);
        if constexpr (Keep) store(widened + k * kPanelWidth + vector * kLanes, v);
        return v;
      });
    };
    const float* end = left + matrix.columns();
    for (; left + 4 <= end; left += 4, weights += 4 * kPanelWidth, widened += Keep ? 4 * kPanelWidth : 0, ahead += pace) {
      __builtin_prefetch(ahead, 0, 2);
      step(0); step(1); step(2); step(3);
    }
    for (; left < end; ++left, weights += kPanelWidth, widened += Keep ? kPanelWidth : 0) step(0);
    alignas(kCacheLine) float sums[Rows * kPanelWidth];
    tile.store_to(sums, kPanelWidth);
    finish(sums, kPanelWidth, first_row, Rows, panel);
  }
};

const int kWiden = knob("WIDEN", 1000), kP1 = knob("P1", 4), kStreamRows = knob("STREAM", 6);
alignas(64) float scratch[2][8192 * kPanelWidth];

template <class T>
void multiply_as(const Product& product, ThreadPool& pool) {
  const int rows = product.in.rows, panels = product.matrix.panel_count();
  if (rows <= kStreamRows) {
    with_constant<kTileRows>(rows, [&](auto count) {
      constexpr int Rows = decltype(count)::value;
      const auto go = [&](auto p) {
        constexpr int Panels = decltype(p)::value;
        const int spacing = panels / Panels;
        pool.run(spacing + panels % Panels, [&](int task, int) {
          if (task < spacing) product.stream<T, Rows, Panels>(task, spacing);
          else product.stream<T, Rows, 1>(spacing * Panels + task - spacing, 0);
        });
      };
      if constexpr (Rows == 1) with_constant<6>(kP1, go);
      else go(std::integral_constant<int, Rows == 2 ? 2 : 1>{});
    });
    return;
  }
  const int most = std::max(kMinBlockRows, int(kBlockBytes / (product.in.stride * sizeof(float))));
  const int block_rows = round_up(ceil_div(rows, ceil_div(rows, most)), kTileRows);
  const int blocks = ceil_div(rows, block_rows);
  const size_t panel_bytes = product.matrix.panel_size() * sizeof(T);
  pool.run(blocks * panels, [&](int task, int thread) {
    const int panel = task % panels, first = task / panels * block_rows, count = std::min(block_rows, rows - first);
    const T* weights = product.matrix.panel<T>(panel);
    const char* ahead = reinterpret_cast<const char*>(weights) + panel_bytes;
    const size_t pace = std::min<size_t>(kCacheLine, ceil_div(4 * kPanelWidth * sizeof(T), ceil_div(count, kTileRows)));
    for_each_row_tile(count, [&](int offset, int tile_rows) {
      with_constant<kTileRows>(tile_rows, [&](auto n) {
        constexpr int Rows = decltype(n)::value;
        if (count < kWiden) product.tile<T, Rows, false>(weights, nullptr, first + offset, panel, ahead, pace);
        else if (offset == 0) product.tile<T, Rows, true>(weights, scratch[thread], first, panel, ahead, pace);
        else product.tile<float, Rows, false>(scratch[thread], nullptr, first + offset, panel, ahead, pace);
      });
      ahead += pace * size_t(product.matrix.columns() / 4);
    });
  });
}

}  // namespace

void multiply(RowSpan out, RowSpan in, const PackedMatrix& matrix, const float* bias, int activation,
              ThreadPool& pool) {
  if (in.rows == 0) return;
  const Product product{out, in, matrix, bias, activation};
  with_type(matrix.format(), [&](auto type) { multiply_as<decltype(type)>(product, pool); });
}

}  // namespace lb::cpu

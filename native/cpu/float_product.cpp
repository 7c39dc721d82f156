#include "cpu/float_matrix.h"

namespace lb::cpu {
namespace {

constexpr size_t kStreamBytesAhead = 2048;  // over all of a thread's streams
constexpr int kBlockRows = 16 * kTileRows;

template <class T>
struct Product {
  RowSpan out, in;
  const Matrix& matrix;
  const float* bias;

  // Up to three rows, for which memory is the limit. Reading several panels side by side keeps more loads in flight.
  template <int Rows>
  void run_streaming(ThreadPool& pool) const {
    constexpr int Panels = Rows == 1 ? 4 : 2;
    const int panels = matrix.panel_count(), spacing = panels / Panels;
    pool.run(spacing + panels % Panels, [&](int task, int) {
      if (task < spacing) return stream<Rows, Panels>(task, spacing);
      stream<Rows, 1>(spacing * Panels + task - spacing, 0);
    });
  }

  // More rows, for which arithmetic is the limit. A block of rows stays in cache while panels pass by.
  void run_tiled(ThreadPool& pool) const {
    const int block_rows = round_up(ceil_div(in.rows, ceil_div(in.rows, kBlockRows)), kTileRows);
    const int panels = matrix.panel_count();
    pool.run(ceil_div(in.rows, block_rows) * panels, [&](int task, int) {
      const int panel = task % panels, first = task / panels * block_rows, rows = std::min(block_rows, in.rows - first);
      // The tiles share out fetching the next panel, so that memory works evenly all the while.
      const char* ahead = matrix.panel<char>(panel + 1);
      const size_t pace = ceil_div(kUnroll * kPanelWidth * sizeof(T), ceil_div(rows, kTileRows));
      for_each_row_tile(rows, [&](int offset, int count) {
        with_constant<kTileRows>(count, [&](auto constant) { tile<constant()>(first + offset, panel, ahead, pace); });
        ahead += pace * size_t(matrix.columns() / kUnroll);
      });
    });
  }

 private:
  template <int Rows, int Panels>
  __attribute__((noinline)) void stream(int first_panel, int spacing) const {
    const T* weights = matrix.panel<T>(first_panel);
    const size_t apart = matrix.panel_bytes() / sizeof(T) * size_t(spacing);
    const size_t ahead = kStreamBytesAhead / Panels / sizeof(T);
    Tile<Rows, Panels * kTileVectors> tile;
    tile.clear();
    RowCursor left(in.data, in.stride);
    for (int count = matrix.columns(); count > 0; --count, left.advance(1), advance(weights, kPanelWidth)) {
      LB_UNROLL
      for (int panel = 0; panel < Panels; ++panel) prefetch<kPanelWidth * sizeof(T)>(weights + panel * apart + ahead);
      tile.add(left, 0, [&](int vector) {
        return load(weights + vector / kTileVectors * apart + vector % kTileVectors * kLanes);
      });
    }
    alignas(kCacheLine) float sums[Rows * Panels * kPanelWidth];
    tile.store_to(sums, Panels * kPanelWidth);
    for (int panel = 0; panel < Panels; ++panel) {
      matrix.finish(sums + panel * kPanelWidth, Panels * kPanelWidth, out.slice(0, Rows), first_panel + panel * spacing,
                    bias);
    }
  }

  // Fetches `pace` bytes from `ahead` on for each kUnroll columns.
  template <int Rows>
  __attribute__((noinline)) void tile(int first_row, int panel, const char* ahead, size_t pace) const {
    const T* weights = matrix.panel<T>(panel);
    RowCursor left(in.row(first_row), in.stride);
    // The results' cache lines may be in memory or on another core, and a store that waits holds up all behind it.
    for (int row = 0; row < Rows; ++row)
      __builtin_prefetch(out.row(first_row + row) + panel * matrix.outputs_per_panel(), 1);
    Tile<Rows, kTileVectors> tile;
    tile.clear();
    for (int count = matrix.columns() / kUnroll; count > 0; --count) {
      prefetch<kUnroll * kPanelWidth * sizeof(T)>(ahead);
      LB_UNROLL
      for (int at = 0; at < kUnroll; ++at) {
        tile.add(left, at, [&](int vector) { return load(weights + at * kPanelWidth + vector * kLanes); });
      }
      left.advance(kUnroll);
      advance(weights, kUnroll * kPanelWidth);
      advance(ahead, pace);
    }
    for (int count = matrix.columns() % kUnroll; count > 0; --count, left.advance(1), weights += kPanelWidth) {
      tile.add(left, 0, [&](int vector) { return load(weights + vector * kLanes); });
    }
    alignas(kCacheLine) float sums[Rows * kPanelWidth];
    tile.store_to(sums, kPanelWidth);
    matrix.finish(sums, kPanelWidth, out.slice(first_row, Rows), panel, bias);
  }
};

}  // namespace

void FloatMatrix::multiply(RowSpan out, RowSpan in, const float* bias) const {
  ThreadPool& pool = workshop_.pool;
  constexpr int kMostStreamedRows = kTileRows / 2;
  if (in.rows == 0) return;
  with_stored_type([&](auto type) {
    const Product<decltype(type)> product{out, in, *this, bias};
    if (in.rows > kMostStreamedRows) return product.run_tiled(pool);
    with_constant<kMostStreamedRows>(in.rows, [&](auto rows) { product.template run_streaming<rows()>(pool); });
  });
}

}  // namespace lb::cpu

#include "cpu/float_matrix.h"
#include "cpu/panel_tasks.h"

namespace lb::cpu {
namespace {

constexpr int kBlockTiles = 16;

template <class T>
struct Gemm {
  RowSpan out, in;
  const Matrix& matrix;
  const Epilogue& epilogue;

  template <int Rows>
  void run_streaming(ThreadPool& pool) const {
    stream_panels<Rows == 1 ? 4 : 2>(
        pool, matrix, [&](auto panels, int first, int spacing) { stream<Rows, panels()>(first, spacing); });
  }

  void run_tiled(ThreadPool& pool) const {
    const RowTiles tiles(in.rows, kTileRows);
    for_each_block(pool, matrix, tiles, kBlockTiles, [&](int panel, Span block) {
      // Each tile prefetches a share of the next panel, so that memory traffic is spread evenly.
      const char* ahead = matrix.panel<char>(panel + 1);
      const size_t pace = ceil_div(kUnroll * kPanelWidth * sizeof(T), block.count);
      for (int index = block.first; index < block.end(); ++index, ahead += pace * size_t(matrix.columns() / kUnroll)) {
        const Span rows = tiles[index];
        with_constant<kTileRows>(rows.count, [&](auto count) { tile<count()>(rows.first, panel, ahead, pace); });
      }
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
                    epilogue);
    }
  }

  // Prefetches `pace` bytes from `ahead` on for each kUnroll columns.
  template <int Rows>
  __attribute__((noinline)) void tile(int first_row, int panel, const char* ahead, size_t pace) const {
    const T* weights = matrix.panel<T>(panel);
    RowCursor left(in.row(first_row), in.stride);
    matrix.prefetch_results(out.slice(first_row, Rows), panel);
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
    matrix.finish(sums, kPanelWidth, out.slice(first_row, Rows), panel, epilogue);
  }
};

}  // namespace

void FloatMatrix::multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const {
  ThreadPool& pool = workspace_.pool;
  constexpr int kMostStreamedRows = kTileRows / 2;
  if (in.rows == 0) return;
  with_stored_type([&](auto type) {
    const Gemm<decltype(type)> gemm{out, in, *this, epilogue};
    if (in.rows > kMostStreamedRows) return gemm.run_tiled(pool);
    with_constant<kMostStreamedRows>(in.rows, [&](auto rows) { gemm.template run_streaming<rows()>(pool); });
  });
}

}  // namespace lb::cpu

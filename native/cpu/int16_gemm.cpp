// GEMM with 16-bit integers. A run of columns is summed exactly in int32, and the runs are added in order in floats, so
// no result depends on the batch.
#include "cpu/int16_matrix.h"
#include "cpu/panel_tasks.h"

#ifdef LB_INT16_GEMM

namespace lb::cpu {
namespace {

constexpr int kRunColumns = Int16Matrix::kRunColumns;
constexpr size_t kLineBytes = Int16Matrix::kLineBytes;
constexpr int kBlockTiles = 12;
// Sums within a run are exact, so one row may read a wide panel's run in parts, side by side, each in a page of its
// own.
constexpr int kRunParts = kLineBytes / kCacheLine;

// One row's inputs in one run of columns.
struct alignas(kCacheLine) RoundedRun {
  int16_t codes[kRunColumns];
  float scale;
};

// What a loop prefetches. Its kUnroll steps prefetch addresses `apart` bytes apart, which advance by `pace` bytes in
// each iteration.
struct Prefetch {
  const char* first;
  size_t apart, pace;
};

// A pair of columns of a panel, in registers.
class Line {
 public:
  LB_INLINE explicit Line(const char* weights) {
    LB_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector)
      vectors_[vector] = load_as<Bits>(weights + vector * sizeof(Bits));
  }

  LB_INLINE void add_to(Bits (&sums)[kTileVectors], const void* two_inputs) const {
    add_pairs(sums, load_as<int32_t>(two_inputs) + Bits{}, vectors_);
  }

 private:
  Bits vectors_[kTileVectors];
};

template <int Vectors>
LB_INLINE void add_scaled(float* totals, const Bits (&sums)[Vectors], float scale) {
  LB_UNROLL
  for (int vector = 0; vector < Vectors; ++vector) {
    float* total = totals + vector * kLanes;
    store(total, fma(__builtin_convertvector(sums[vector], Vec), splat(scale), load(total)));
  }
}

// totals += a tile's products over one run.
template <int Rows, size_t FetchedBytes>
__attribute__((noinline)) void add_run(float* totals, const RoundedRun* inputs, const char* weights, int iterations,
                                       const Prefetch& next) {
  const char *codes = reinterpret_cast<const char*>(inputs), *ahead = next.first;
  const size_t apart = next.apart, pace = next.pace;
  Bits sums[Rows][kTileVectors] = {};
  do {
    LB_UNROLL
    for (int step = 0; step < kUnroll; ++step) {
      prefetch<FetchedBytes>(ahead + step * apart);
      const Line line(weights + step * kLineBytes);
      LB_UNROLL
      for (int row = 0; row < Rows; ++row) line.add_to(sums[row], codes + row * sizeof(RoundedRun) + 4 * step);
    }
    advance(ahead, pace);
    advance(codes, 4 * kUnroll);
    advance(weights, kUnroll * kLineBytes);
  } while (--iterations > 0);
  LB_UNROLL
  for (int row = 0; row < Rows; ++row) add_scaled(totals + row * kPanelWidth, sums[row], inputs[row].scale);
}

struct Gemm {
  RowSpan out, in;
  const Int16Matrix& matrix;
  const Epilogue& epilogue;
  RoundedRun* rounded;  // [run][row]
  RowTiles tiles{in.rows, kTileRows};

  void run(ThreadPool& pool) const {
    pool.run(tiles.count(), [&](int tile, int) {
      for (int row = tiles[tile].first; row < tiles[tile].end(); ++row) round_inputs(row);
    });
    if (in.rows > 1) {
      return for_each_block(pool, matrix, tiles, kBlockTiles, [&](int panel, Span block) { multiply(panel, block); });
    }
    stream_panels<4>(pool, matrix, [&](auto panels, int first, int spacing) { stream<panels()>(first, spacing); });
  }

 private:
  int run_count() const { return ceil_div(matrix.columns(), kRunColumns); }
  int columns_of(int run) const { return std::min(kRunColumns, matrix.padded_columns() - run * kRunColumns); }
  int iterations_of(int run) const { return columns_of(run) / 2 / kUnroll; }
  RoundedRun* inputs_of(int run, int row) const { return rounded + size_t(run) * size_t(in.rows) + row; }
  const char* weights_of(int panel, int run) const {
    return matrix.panel<char>(panel) + size_t(run) * kRunColumns / 2 * kLineBytes;
  }

  void round_inputs(int row) const {
    for (int run = 0; run < run_count(); ++run) {
      const int count = columns_of(run), given = matrix.columns() - run * kRunColumns;
      const float* values = in.row(row) + run * kRunColumns;
      float padded[kRunColumns];
      if (given < count) {
        std::fill(std::copy_n(values, given, padded), padded + count, 0.0f);
        values = padded;
      }
      RoundedRun& to = *inputs_of(run, row);
      // The addend covers values whose squares are too small for a float.
      to.scale = (length_of(values, count) + 0x1p-50f) * (1 / Int16Matrix::kLargestCode);
      round_to_int16(to.codes, values, count, 1 / to.scale);
    }
  }

  // GEMV: with one row, memory bandwidth is the limit.
  template <int Panels>
  __attribute__((noinline)) void stream(int first_panel, int spacing) const {
    constexpr int kLinesAhead = 512 / kLineBytes;
    const size_t apart = matrix.panel_bytes() * size_t(spacing);
    alignas(kCacheLine) float totals[Panels][kPanelWidth] = {};
    for (int run = 0; run < run_count(); ++run) {
      const RoundedRun& inputs = *inputs_of(run, 0);
      const char* weights = weights_of(first_panel, run);
      const int part_lines = columns_of(run) / 2 / kRunParts;
      Bits sums[Panels][kTileVectors] = {};
      for (int at = 0; at < part_lines; ++at) {
        // Past a part's end comes the same part of the next run.
        const int ahead = kLinesAhead + (at + kLinesAhead < part_lines ? 0 : (kRunParts - 1) * part_lines);
        LB_UNROLL
        for (int part = 0; part < kRunParts; ++part) {
          const int line = part * part_lines + at;
          LB_UNROLL
          for (int panel = 0; panel < Panels; ++panel) {
            const char* own = weights + panel * apart + line * kLineBytes;
            prefetch<kLineBytes>(own + ahead * kLineBytes);
            Line(own).add_to(sums[panel], inputs.codes + 2 * line);
          }
        }
      }
      LB_UNROLL
      for (int panel = 0; panel < Panels; ++panel) add_scaled(totals[panel], sums[panel], inputs.scale);
    }
    for (int panel = 0; panel < Panels; ++panel) {
      matrix.finish(totals[panel], kPanelWidth, out, first_panel + panel * spacing, epilogue);
    }
  }

  // A run of weights stays in L1 while it is multiplied with all of the block's tiles.
  void multiply(int panel, Span block) const {
    Span spans[kBlockTiles];
    for (int tile = 0; tile < block.count; ++tile) spans[tile] = tiles[block.first + tile];
    const int first_row = spans[0].first, row_count = spans[block.count - 1].end() - first_row;
    alignas(kCacheLine) float totals[kBlockTiles * kTileRows * kPanelWidth];
    std::fill_n(totals, row_count * kPanelWidth, 0.0f);
    for (int run = 0; run < run_count(); ++run) {
      const char* weights = weights_of(panel, run);
      // Each tile prefetches a share of the next run, so that memory traffic is spread evenly.
      const size_t iterations = size_t(iterations_of(run));
      Prefetch ahead{weights + kRunColumns / 2 * kLineBytes, iterations * kLineBytes,
                     ceil_div(kLineBytes, block.count)};
      for (int tile = 0; tile < block.count; ++tile, ahead.first += iterations * ahead.pace) {
        const Span rows = spans[tile];
        if (run == run_count() - 1) matrix.prefetch_results(out.slice(rows.first, rows.count), panel);
        with_constant<kTileRows>(rows.count, [&](auto count) {
          const auto add = ahead.pace > kCacheLine ? add_run<count(), kLineBytes> : add_run<count(), kCacheLine>;
          add(totals + (rows.first - first_row) * kPanelWidth, inputs_of(run, rows.first), weights, int(iterations),
              ahead);
        });
      }
    }
    matrix.finish(totals, kPanelWidth, out.slice(first_row, row_count), panel, epilogue);
  }
};

}  // namespace

void Int16Matrix::multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const {
  if (in.rows == 0) return;
  Pages& pages = workspace_.rounded_inputs;
  pages.reserve(size_t(in.rows) * size_t(ceil_div(columns(), kRunColumns)) * sizeof(RoundedRun));
  Gemm{out, in, *this, epilogue, reinterpret_cast<RoundedRun*>(pages.data())}.run(workspace_.pool);
}

}  // namespace lb::cpu

#endif

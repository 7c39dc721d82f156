// GEMM with 8-bit or 4-bit weights. Each run of columns is summed exactly in integers, and the runs in order in
// floats, so no result depends on the batch.
#include "cpu/panel_tasks.h"
#include "cpu/quantized_matrix.h"

namespace lb::cpu {
namespace {

constexpr size_t kLineBytes = QuantizedMatrix::kLineBytes;
constexpr int kMostStreamedRows = 2;
constexpr int kRunSteps = kRunColumns / 4;
constexpr int kBlockTiles = 192 / kIntegerTileRows;

// One row's inputs in one run of columns.
struct RoundedRun {
  int8_t codes[kRunColumns];
  float scale;
  float correction;  // what a weight's zero adds to the sum; with 4 bits, for each unit of the zero
};

template <int Width>
void round_run(RoundedRun& run, const float* values) {
  using Narrow = int8_t __attribute__((vector_size(kLanes)));
  // As integers, NaN's bits are the largest, and so it reaches the scale.
  Bits lane_max{};
  for (int at = 0; at < kRunColumns; at += kLanes) {
    const Bits magnitudes = load_as<Bits>(values + at) & 0x7fffffff;
    lane_max = magnitudes > lane_max ? magnitudes : lane_max;
  }
  int32_t abs_max = bit_cast<int32_t>(0x1p-100f);
  for (int lane = 0; lane < kLanes; ++lane) abs_max = std::max(abs_max, lane_max[lane]);
  run.scale = bit_cast<float>(abs_max) * (1.0f / 127);

  const Vec inverse = splat(127 / bit_cast<float>(abs_max)), rounder = splat(kIntegerRounder);
  Vec sums{};
  for (int at = 0; at < kRunColumns; at += kLanes) {
    const Vec rounded = fma(load(values + at), inverse, rounder);
    store_as(run.codes + at, __builtin_convertvector((Bits)rounded, Narrow));
    sums += rounded - rounder;
  }
  run.correction = -sum_lanes(sums) * (Width == 4 ? 1 : kByteOffset);
}

template <int Width>
struct Gemm {
  RowSpan out, in;
  const QuantizedMatrix& matrix;
  const Epilogue& epilogue;
  const int32_t* order;
  int runs_per_group;
  RoundedRun* rounded;  // [tile][run][row of the tile]
  RowTiles tiles{in.rows, kIntegerTileRows};

  void run(ThreadPool& pool) const {
    pool.run(tiles.count(), [&](int index, int) { round_inputs(tiles[index]); });
    if (in.rows > kMostStreamedRows) return run_tiled(pool);
    with_constant<kMostStreamedRows>(in.rows, [&](auto rows) { run_streaming<rows()>(pool); });
  }

 private:
  static constexpr size_t kRunBytes = kRunColumns * Width / 32 * kLineBytes;

  int run_count() const { return ceil_div(matrix.columns(), kRunColumns); }

  void round_inputs(Span rows) const {
    RoundedRun* next = rounded + size_t(rows.first) * size_t(run_count());
    for (int first = 0; first < matrix.columns(); first += kRunColumns) {
      const int count = std::min(kRunColumns, matrix.columns() - first);
      for (int row = rows.first; row < rows.end(); ++row, ++next) {
        if (!order && count == kRunColumns) {
          round_run<Width>(*next, in.row(row) + first);
          continue;
        }
        float values[kRunColumns] = {};
        for (int at = 0; at < count; ++at) values[at] = in.row(row)[order ? order[first + at] : first + at];
        round_run<Width>(*next, values);
      }
    }
  }

  template <int Rows>
  void run_streaming(ThreadPool& pool) const {
    const size_t pace = matrix.panel_bytes() / size_t(run_count() * kRunSteps);
    stream_panels<(kLineBytes > kCacheLine ? 1 : 2)>(pool, matrix, [&](auto panels, int first, int spacing) {
      tile<Rows, panels()>(0, first, spacing, matrix.panel<char>(first) + kStreamBytesAhead / panels(), pace);
    });
  }

  void run_tiled(ThreadPool& pool) const {
    for_each_block(pool, matrix, tiles, kBlockTiles, [&](int panel, Span block) {
      // Each tile prefetches a share of the next panel, so that memory traffic is spread evenly.
      const char* ahead = matrix.panel<char>(panel + 1);
      const size_t pace = ceil_div(matrix.panel_bytes(), block.count * run_count() * kRunSteps);
      for (int index = block.first; index < block.end(); ++index, ahead += pace * size_t(run_count() * kRunSteps)) {
        const Span rows = tiles[index];
        with_constant<kIntegerTileRows>(rows.count,
                                        [&](auto count) { tile<count(), 1>(rows.first, panel, 0, ahead, pace); });
      }
    });
  }

  // Prefetches `pace` bytes from `ahead` on in each step. Prefetching a run's bytes in one burst is a quarter slower.
  template <int Rows, int Panels>
  __attribute__((noinline)) void tile(int first_row, int panel, int spacing, const char* ahead, size_t pace) const {
    constexpr int Vectors = Panels * kTileVectors;
    const size_t apart = matrix.panel_bytes() * size_t(spacing);
    const auto offset = [apart](int vector, size_t bytes) {
      return vector / kTileVectors * apart + vector % kTileVectors * kLanes * bytes;
    };
    const RoundedRun* inputs = rounded + size_t(first_row) * size_t(run_count());
    const char* weights = matrix.panel<char>(panel);
    const char* group = nullptr;
    // The integer sums take the registers, so these stay in memory.
    alignas(kCacheLine) float stored[Rows * Vectors * kLanes] = {};
    float* totals = stored;
    advance(totals, 0);

    for (int left = run_count(), left_in_group = 0; left > 0;
         --left, advance(inputs, Rows), advance(weights, kRunBytes)) {
      if (Width == 4 && left_in_group-- == 0) {
        group = weights;
        weights += kLineBytes;
        left_in_group = runs_per_group - 1;
      }

      Bits sums[Rows][Vectors] = {};
      LB_UNROLL
      for (int step = 0; step < kRunSteps; ++step) {
        LB_UNROLL
        for (int index = 0; index < Panels; ++index) prefetch<kLineBytes>(ahead + index * apart);
        advance(ahead, pace);
        Bits operands[Vectors];
        LB_UNROLL
        for (int vector = 0; vector < Vectors; ++vector) {
          const auto words = load_as<Words>(weights + step * Width / 8 * kLineBytes + offset(vector, 4));
          operands[vector] = (Bits)(Width == 8 ? words : words >> step % 2 * 4 & 0x0f0f0f0f);
        }
        LB_UNROLL
        for (int row = 0; row < Rows; ++row) {
          const Bits four = load_as<int32_t>(inputs[row].codes + 4 * step) + Bits{};
          LB_UNROLL
          for (int vector = 0; vector < Vectors; ++vector) Dot<Width>::add(sums[row][vector], operands[vector], four);
        }
        advance(weights, 0);  // a second load is cheaper than keeping the words for their other halves
      }

      LB_UNROLL
      for (int vector = 0; vector < Vectors; ++vector) {
        Vec scales{}, zeros{};
        if constexpr (Width == 4) {
          const auto* header = reinterpret_cast<const F16*>(group + offset(vector, sizeof(F16)));
          scales = load(header);
          zeros = load(header + kPanelWidth);
        }
        LB_UNROLL
        for (int row = 0; row < Rows; ++row) {
          Vec sum = __builtin_convertvector(Dot<Width>::total(sums[row][vector]), Vec);
          if constexpr (Width == 4) sum = fma(zeros, splat(inputs[row].correction), sum) * scales;
          if constexpr (Width == 8 && kByteOffset != 0) sum += splat(inputs[row].correction);
          Vec& total = reinterpret_cast<Vec*>(totals)[row * Vectors + vector];
          total = fma(sum, splat(inputs[row].scale), total);
        }
      }
      advance(totals, 0);
    }
    for (int index = 0; index < Panels; ++index) {
      matrix.finish(totals + index * kPanelWidth, Vectors * kLanes, out.slice(first_row, Rows), panel + index * spacing,
                    epilogue);
    }
  }
};

}  // namespace

void QuantizedMatrix::multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const {
  if (in.rows == 0) return;
  Pages& pages = workspace_.rounded_inputs;
  pages.reserve(size_t(in.rows) * size_t(ceil_div(columns(), kRunColumns)) * sizeof(RoundedRun));
  auto* rounded = reinterpret_cast<RoundedRun*>(pages.data());
  const int32_t* order = order_.empty() ? nullptr : order_.data();
  const int runs_per_group = spec_.group_size / kRunColumns;
  if (spec_.format == LB_INT8) return Gemm<8>{out, in, *this, epilogue, order, 0, rounded}.run(workspace_.pool);
  Gemm<4>{out, in, *this, epilogue, order, runs_per_group, rounded}.run(workspace_.pool);
}

}  // namespace lb::cpu

// GEMM with 16-bit integers. A run of columns is summed exactly in int32, and the runs are added in order in floats, so
// no result depends on the batch.
#include "cpu/gemm_inputs.h"
#include "cpu/int16_matrix.h"
#include "cpu/panel_tasks.h"

namespace lb::cpu {
namespace {

constexpr size_t kLineBytes = SmoothedMatrix::kLineBytes;
// An input this many times a typical one costs its run nearly what bf16's rounding costs a whole row.
constexpr float kOutlierRatio = 512;
// Winograd's product holds two lines of weights in registers.
constexpr int kGemmTileRows = kUsesWinograd ? kTileRows - 1 : kTileRows;
// With fewer, memory is the limit, and it is quicker to read a run from front to back.
constexpr int kFewestWinogradTiles = 4;
constexpr int kBlockTiles = kUsesWinograd ? 16 : 12;

// One row's inputs in one run of columns.
struct alignas(kCacheLine) RoundedRun {
  int16_t codes[Int16Matrix::kRunColumns];
  float scale;
  InputCorrections corrections;  // for Winograd's product
};

// A loop prefetches from `first` on, `pace` bytes for each line of int16 that it multiplies.
struct Prefetch {
  const char* first;
  size_t pace;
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

  // Adds this line's products and those of `other`, by Winograd's product.
  LB_INLINE void add_with(const Line& other, Bits (&sums)[kTileVectors], const void* own_inputs,
                          const void* other_inputs) const {
    const Bits a0 = load_as<int32_t>(own_inputs) + Bits{}, a1 = load_as<int32_t>(other_inputs) + Bits{};
    LB_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector)
      add_winograd_pairs(sums[vector], a0, a1, vectors_[vector], other.vectors_[vector]);
  }

 private:
  Bits vectors_[kTileVectors];
};

// A line of FP8 has two pairs of columns.
LB_INLINE void add_fp8_line(Bits (&sums)[kTileVectors], const char* weights, const int16_t* four_inputs) {
  Bits first[kTileVectors], second[kTileVectors];
  LB_UNROLL
  for (int vector = 0; vector < kTileVectors; ++vector) {
    const Bits words = load_as<Bits>(weights + vector * sizeof(Bits));
    first[vector] = Fp8Matrix::decode<0>(words);
    second[vector] = Fp8Matrix::decode<1>(words);
  }
  add_pairs(sums, load_as<int32_t>(four_inputs) + Bits{}, first);
  add_pairs(sums, load_as<int32_t>(four_inputs + 2) + Bits{}, second);
}

// Writes lines of FP8 as twice as many of int16.
void decode_fp8(Bits* to, const char* weights, int lines) {
  for (int line = 0; line < lines; ++line, weights += kLineBytes, to += 2 * kTileVectors) {
    LB_UNROLL
    for (int vector = 0; vector < kTileVectors; ++vector) {
      const Bits words = load_as<Bits>(weights + vector * sizeof(Bits));
      to[vector] = Fp8Matrix::decode<0>(words);
      to[kTileVectors + vector] = Fp8Matrix::decode<1>(words);
    }
  }
}

// totals = before + the scaled sums. Only FP8 has `weight_scales`.
template <bool IsFp8>
LB_INLINE void add_scaled(float* totals, const float* before, const Bits (&sums)[kTileVectors], float scale,
                          const float* weight_scales) {
  LB_UNROLL
  for (int vector = 0; vector < kTileVectors; ++vector) {
    Vec sum = __builtin_convertvector(sums[vector], Vec);
    if constexpr (IsFp8) sum *= load(weight_scales + vector * kLanes);
    store(totals + vector * kLanes, fma(sum, splat(scale), load(before + vector * kLanes)));
  }
}

// One run of a panel's weights, as int16.
struct WeightRun {
  const char* lines;
  int columns;
  const float* scales;                   // only FP8 has them
  const WeightCorrections* corrections;  // for Winograd's product
};

template <int Rows>
LB_INLINE void add_line(Bits (&sums)[Rows][kTileVectors], const char* codes, const char* weights) {
  const Line line(weights);
  LB_UNROLL
  for (int row = 0; row < Rows; ++row) line.add_to(sums[row], codes + row * sizeof(RoundedRun));
}

template <int Rows, size_t FetchedBytes>
LB_INLINE void sum_directly(Bits (&sums)[Rows][kTileVectors], const RoundedRun* inputs, const WeightRun& run,
                            Prefetch ahead) {
  const char *codes = reinterpret_cast<const char*>(inputs), *weights = run.lines;
  int iterations = run.columns / 2 / kUnroll;
  do {
    LB_UNROLL
    for (int step = 0; step < kUnroll; ++step) {
      prefetch<FetchedBytes>(ahead.first);
      advance(ahead.first, ahead.pace);
      add_line(sums, codes + 4 * step, weights + step * kLineBytes);
    }
    advance(codes, 4 * kUnroll);
    advance(weights, kUnroll * kLineBytes);
  } while (--iterations > 0);
}

// A step takes a line from each third of the run.
template <int Rows, size_t FetchedBytes>
LB_INLINE void sum_by_winograd(Bits (&sums)[Rows][kTileVectors], const RoundedRun* inputs, const WeightRun& run,
                               Prefetch ahead) {
  LB_UNROLL
  for (int at = 0; at < Rows * kTileVectors; ++at) {
    const int row = at / kTileVectors, vector = at % kTileVectors;
    sums[row][vector] = (Bits)(-inputs[row].corrections.sum - (Words)run.corrections->sums[vector]);
  }
  LB_UNROLL
  for (int row = 0; row < Rows; ++row) {
    const InputCorrections& own = inputs[row].corrections;
    Line(run.lines + size_t(own.excess_line) * kLineBytes).add_to(sums[row], own.excess);
  }
  const size_t lines = size_t(winograd_lines(run.columns));
  const char *codes[3], *weights[3];
  LB_UNROLL
  for (int part = 0; part < 3; ++part) {
    codes[part] = reinterpret_cast<const char*>(inputs) + 4 * part * lines;
    weights[part] = run.lines + part * lines * kLineBytes;
  }
  const char* end = weights[1];
  do {
    prefetch<FetchedBytes>(ahead.first);
    advance(ahead.first, 3 * ahead.pace);
    const Line first(weights[0]), second(weights[1]);
    LB_UNROLL
    for (int row = 0; row < Rows; ++row)
      first.add_with(second, sums[row], codes[0] + row * sizeof(RoundedRun), codes[1] + row * sizeof(RoundedRun));
    add_line(sums, codes[2], weights[2]);
    LB_UNROLL
    for (int part = 0; part < 3; ++part) advance(codes[part], 4), advance(weights[part], kLineBytes);
  } while (weights[0] < end);
  for (int left = run.columns / 2 % 3; left > 0; --left, codes[2] += 4, weights[2] += kLineBytes)
    add_line(sums, codes[2], weights[2]);
}

// totals = before + a tile's products over one run.
template <bool IsFp8, int Rows, bool ByWinograd, size_t FetchedBytes>
__attribute__((noinline)) void add_run(float* totals, const float* before, const RoundedRun* inputs,
                                       const WeightRun& run, Prefetch ahead) {
  Bits sums[Rows][kTileVectors] = {};
  if constexpr (ByWinograd) {
    sum_by_winograd<Rows, FetchedBytes>(sums, inputs, run, ahead);
  } else {
    sum_directly<Rows, FetchedBytes>(sums, inputs, run, ahead);
  }
  const float* weight_scales = run.scales;
  LB_UNROLL
  for (int row = 0; row < Rows; ++row)
    add_scaled<IsFp8>(totals + row * kPanelWidth, before + row * kPanelWidth, sums[row], inputs[row].scale,
                      weight_scales);
}

template <class AnyMatrix>
class Gemm {
 public:
  Gemm(const AnyMatrix& matrix, Workspace& workspace, RowSpan out, RowSpan in, const Epilogue& epilogue)
      : matrix_(matrix),
        epilogue_(epilogue),
        out_(out),
        rows_(in.rows),
        run_count_(ceil_div(matrix.columns(), matrix.run_columns())),
        tiles_(in.rows, kGemmTileRows),
        by_winograd_(kUsesWinograd && tiles_.count() >= kFewestWinogradTiles),
        inputs_(workspace, in, matrix.columns(),
                {kOutlierRatio, size_t(run_count_) * sizeof(RoundedRun), nullptr, &matrix.column_scales()}) {}

  void run(ThreadPool& pool) const {
    pool.run(tiles_.count(), [&](int tile, int thread) {
      for (int row = tiles_[tile].first; row < tiles_[tile].end(); ++row) round_inputs(row, thread);
    });
    if (rows_ > kMostStreamedRows) {
      return for_each_block(pool, matrix_, tiles_, kBlockTiles, [&](int panel, Span block) { multiply(panel, block); });
    }
    with_constant<kMostStreamedRows>(rows_, [&](auto rows) { run_streaming<rows()>(pool); });
  }

 private:
  static constexpr bool kIsFp8 = std::is_same_v<AnyMatrix, Fp8Matrix>;
  static constexpr int kMostStreamedRows = kIsFp8 ? 1 : 3;
  static constexpr size_t kPairBytes = 2 * kLineBytes / AnyMatrix::kLineColumns;  // of a panel, as stored
  // The largest input that Winograd's product can add to a weight.
  static constexpr int16_t kInputLimit = int16_t(INT16_MAX - 1 - AnyMatrix::kLargestWeight);
  // A run's second largest input is at most its length over the root of 2.
  static constexpr float kCoarsening = 1.19f;
  static_assert(!kUsesWinograd || AnyMatrix::kLargestCode / 1.414 / kCoarsening / kCoarsening + 1 <= kInputLimit);

  // Two wide panels side by side keep enough loads in flight. Narrow ones take as many as the registers allow.
  template <int Rows>
  void run_streaming(ThreadPool& pool) const {
    stream_panels<(Rows > 1 || kLineBytes > kCacheLine ? 2
                   : kIsFp8                            ? 3
                                                       : 4)>(pool, matrix_,
                                  [&](auto panels, int first, int spacing) { stream<Rows, panels()>(first, spacing); });
  }

  int columns_of(int run) const {
    return std::min(matrix_.run_columns(), matrix_.padded_columns() - run * matrix_.run_columns());
  }
  RoundedRun* inputs_of(int run, int row) const {
    return inputs_.rounded<RoundedRun>() + size_t(run) * size_t(rows_) + row;
  }

  LB_INLINE void read_scales([[maybe_unused]] float* to, [[maybe_unused]] int panel, [[maybe_unused]] int run) const {
    if constexpr (kIsFp8) {
      for (int lane = 0; lane < kPanelWidth; lane += kLanes)
        store(to + lane, load(matrix_.scales_of(panel, run) + lane));
    }
  }

  void round_inputs(int row, int thread) const {
    const float* values = inputs_.split(row, thread);
    for (int run = 0; run < run_count_; ++run, values += matrix_.run_columns()) {
      const int count = columns_of(run);
      RoundedRun& to = *inputs_of(run, row);
      // The addend covers values whose squares are too small for a float.
      to.scale = (length_of(values, count) + 0x1p-50f) * (1 / AnyMatrix::kLargestCode);
      round_to_int16(to.codes, values, count, 1 / to.scale);
      if constexpr (kUsesWinograd) limit_inputs(to, values, count);
    }
  }

  // Coarsens a run until at most one input is too large. It does so for every kernel, so that all give the same bits.
  LB_INLINE void limit_inputs(RoundedRun& to, const float* values, int count) const {
    LargeInputs large(to.codes, count, kInputLimit);
    for (int tries = 0; tries < 2 && large.several(); ++tries) {
      to.scale *= kCoarsening;
      round_to_int16(to.codes, values, count, 1 / to.scale);
      large = LargeInputs(to.codes, count, kInputLimit);
    }
    // The codes of NaNs may be anything, and so may their column.
    if (by_winograd_) to.corrections.compute(to.codes, count, std::min(large.column(), count - 1), kInputLimit);
  }

  void finish(float* totals, Span rows, int panel) const {
    inputs_.add_outliers(matrix_, panel, rows, totals, kPanelWidth);
    matrix_.finish(totals, kPanelWidth, out_.slice(rows.first, rows.count), panel, epilogue_);
  }

  // With so few rows, memory bandwidth is the limit.
  template <int Rows, int Panels>
  __attribute__((noinline)) void stream(int first_panel, int spacing) const {
    constexpr size_t kBytesAhead = kStreamBytesAhead / (Panels < 4 ? 2 : 4);
    constexpr int kLineColumns = AnyMatrix::kLineColumns;
    const size_t apart = matrix_.panel_bytes() * size_t(spacing);
    alignas(kCacheLine) float totals[Panels][Rows * kPanelWidth] = {}, weight_scales[kPanelWidth];
    for (int run = 0; run < run_count_; ++run) {
      const RoundedRun* inputs = inputs_of(run, 0);
      const char* weights = matrix_.lines_of(first_panel, run);
      Bits sums[Panels][Rows][kTileVectors] = {};
      for (int line = 0, lines = columns_of(run) / kLineColumns; line < lines; ++line) {
        LB_UNROLL
        for (int panel = 0; panel < Panels; ++panel) {
          const char* own = weights + panel * apart + line * kLineBytes;
          prefetch_streamed<kLineBytes>(own + kBytesAhead);
          if constexpr (kIsFp8) {
            add_fp8_line(sums[panel][0], own, inputs->codes + kLineColumns * line);
          } else {
            const Line pairs(own);
            LB_UNROLL
            for (int row = 0; row < Rows; ++row)
              pairs.add_to(sums[panel][row], inputs[row].codes + kLineColumns * line);
          }
        }
      }
      LB_UNROLL
      for (int panel = 0; panel < Panels; ++panel) {
        read_scales(weight_scales, first_panel + panel * spacing, run);
        LB_UNROLL
        for (int row = 0; row < Rows; ++row) {
          float* own = totals[panel] + row * kPanelWidth;
          add_scaled<kIsFp8>(own, own, sums[panel][row], inputs[row].scale, weight_scales);
        }
      }
    }
    for (int panel = 0; panel < Panels; ++panel) finish(totals[panel], {0, Rows}, first_panel + panel * spacing);
  }

  template <int Rows>
  auto choose_kernel(size_t pace) const {
    // With so many tiles, none is more than a row short. None may fall to the direct kernel, as its inputs are clamped.
    static_assert(kFewestWinogradTiles >= kGemmTileRows - 1 || !kUsesWinograd);
    if constexpr (kUsesWinograd && Rows >= kGemmTileRows - 1) {
      if (by_winograd_ && 3 * pace <= kCacheLine) return add_run<kIsFp8, Rows, true, kCacheLine>;
      if (by_winograd_ && 3 * pace <= 2 * kCacheLine) return add_run<kIsFp8, Rows, true, 2 * kCacheLine>;
      if (by_winograd_) return add_run<kIsFp8, Rows, true, 3 * kCacheLine>;
    }
    if (pace <= kCacheLine) return add_run<kIsFp8, Rows, false, kCacheLine>;
    return add_run<kIsFp8, Rows, false, std::max<size_t>(kPairBytes, kCacheLine)>;
  }

  // A run of weights stays in L1 while it is multiplied with all of the block's tiles.
  void multiply(int panel, Span block) const {
    Span spans[kBlockTiles] = {};
    for (int tile = 0; tile < block.count; ++tile) spans[tile] = tiles_[block.first + tile];
    const int first_row = spans[0].first;
    alignas(kCacheLine) float totals[kBlockTiles * kGemmTileRows * kPanelWidth], weight_scales[kPanelWidth];
    alignas(kCacheLine) Bits decoded[kIsFp8 ? Fp8Matrix::kRunColumns / 2 * kTileVectors : 1];
    alignas(kCacheLine) static constexpr float kZeros[kGemmTileRows * kPanelWidth] = {};
    WeightCorrections corrections;
    // Each tile prefetches a share of the next run, so that memory traffic is spread evenly.
    const size_t pace = ceil_div(kPairBytes, block.count);
    for (int run = 0; run < run_count_; ++run) {
      WeightRun weights{matrix_.lines_of(panel, run), columns_of(run), weight_scales, &corrections};
      if constexpr (kIsFp8) {
        read_scales(weight_scales, panel, run);
        decode_fp8(decoded, weights.lines, weights.columns / Fp8Matrix::kLineColumns);
        weights.lines = reinterpret_cast<const char*>(decoded);
        if (by_winograd_) corrections.compute(weights.lines, weights.columns);
      } else if (by_winograd_) {
        weights.corrections = matrix_.corrections_of(panel, run);
        prefetch<sizeof corrections>(weights.corrections + 1);
      }
      Prefetch ahead{matrix_.lines_of(panel, run + 1), pace};
      for (int tile = 0; tile < block.count; ++tile, ahead.first += size_t(weights.columns / 2) * pace) {
        const Span rows = spans[tile];
        if (run == run_count_ - 1) matrix_.prefetch_results(out_.slice(rows.first, rows.count), panel);
        float* own = totals + (rows.first - first_row) * kPanelWidth;
        with_constant<kGemmTileRows>(rows.count, [&](auto count) {
          choose_kernel<count()>(pace)(own, run > 0 ? own : kZeros, inputs_of(run, rows.first), weights, ahead);
        });
      }
    }
    finish(totals, {first_row, spans[block.count - 1].end() - first_row}, panel);
  }

  const AnyMatrix& matrix_;
  const Epilogue& epilogue_;
  const RowSpan out_;
  const int rows_, run_count_;
  const RowTiles tiles_;
  const bool by_winograd_;
  const GemmInputs inputs_;  // rounded as [run][row]
};

}  // namespace

void Int16Matrix::multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const {
  if (in.rows > 0) Gemm(*this, workspace_, out, in, epilogue).run(workspace_.pool);
}

void Fp8Matrix::multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const {
  if (in.rows > 0) Gemm(*this, workspace_, out, in, epilogue).run(workspace_.pool);
}

}  // namespace lb::cpu

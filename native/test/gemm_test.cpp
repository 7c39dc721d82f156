#include "test/cases.h"

using namespace lb;
using namespace lb::test;

namespace {

// The root mean square of the errors, as a share of that of the values.
double relative_error(const Values& actual, const Values& expected) {
  double errors = 0, values = 0;
  for (size_t at = 0; at < expected.size(); ++at) {
    errors += std::pow(double(actual.at(at)) - expected[at], 2);
    values += std::pow(double(expected[at]), 2);
  }
  return std::sqrt(errors / values);
}

// Multiplies by rows of bf16 weights, with no bias or activation.
Values multiply(const std::vector<BF16>& weights, int columns, const Values& input,
                MakeBackend make = lb::make_backend) {
  const Config config = SmallModel().config();
  const auto backend = make(config);
  const int rows = int(weights.size()) / columns;
  const auto matrix = backend->make_matrix({rows, columns, LB_BF16});
  matrix->write({0, LB_BF16, 0, rows, columns, false}, weights.data());
  const auto in = backend->make_activations(columns), out = backend->make_activations(rows);
  in->assign(input);
  backend->linear({out.get(), in.get(), matrix.get()});
  return out->values();
}

}  // namespace

TEST(gemms_agree_with_the_reference) {
  Random random(2);
  for (int format : {LB_F32, LB_F16, LB_BF16}) {
    for (Epilogue epilogue : kEpilogues) {
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 9, 13, 32, 77}) {
        const Gemm gemm{2 + random.below(rows < 7 ? 600 : 150),
                        2 + random.below(90),
                        format,
                        epilogue,
                        LB_SILU + random.below(2),
                        random.below(2) == 0};
        const Values input = random.values(rows * gemm.inputs, 2);
        const float tolerance = format == LB_F32 ? 5e-5f : 1e-2f;
        CHECK(close(gemm.run(lb::make_backend, input), gemm.run(reference::make_backend, input), tolerance));
      }
    }
  }
}

TEST(a_16_bit_gemm_errs_less_than_rounding_its_inputs_to_f16_would) {
  const Gemm gemm{70, 4099, LB_BF16, Epilogue::kNone, LB_SILU, false};
  for (float outlier : {1.0f, 30.0f, 3000.0f}) {
    Values input = Random(3).values(131 * gemm.inputs, 1), narrowed;
    for (size_t at = 0; at < input.size(); at += 311) input[at] *= outlier;
    for (float value : input) narrowed.push_back(widen(narrow(value)));
    const Values exact = gemm.run(reference::make_backend, input);
    CHECK(relative_error(gemm.run(lb::make_backend, input), exact) <
          relative_error(gemm.run(reference::make_backend, narrowed), exact));
  }
}

// Some models divide a few columns of a matrix by what their norm multiplies the inputs by.
TEST(outliers_cost_a_16_bit_gemm_less_than_rounding_its_inputs_to_bf16_would) {
  constexpr int kRows = 100, kTokens = 5;
  for (int columns : {64, 2048}) {
    for (float outlier : {30.0f, 3000.0f, 50000.0f}) {
      for (float shrink : {1.0f, 10.0f, outlier, INFINITY}) {
        for (int apart : {columns, 23}) {
          describe_case("%d columns, one in %d %g times the rest, its weights / %g", columns, apart, double(outlier),
                        double(shrink));
          Random random(5);
          Values wide = random.values(kRows * columns, 1), input = random.values(kTokens * columns, 1);
          for (int column = 5; column < columns; column += apart) {
            for (int row = 0; row < kRows; ++row) wide[row * columns + column] /= shrink;
            for (int token = 0; token < kTokens; ++token) input[token * columns + column] *= outlier;
          }
          std::vector<BF16> weights;
          for (float weight : wide) weights.push_back(narrow_to_bf16(weight));
          Values narrowed;
          for (float value : input) narrowed.push_back(widen(narrow_to_bf16(value)));
          const Values exact = multiply(weights, columns, input, reference::make_backend);
          CHECK(relative_error(multiply(weights, columns, input), exact) <
                relative_error(multiply(weights, columns, narrowed, reference::make_backend), exact));
        }
      }
    }
  }
}

TEST(an_outlier_that_one_output_takes_up_leaves_the_others_alone) {
  constexpr int kRows = 64, kColumns = 192;
  std::vector<BF16> weights;
  for (float weight : Random(5).weights(kRows * kColumns, 1)) weights.push_back(narrow_to_bf16(weight));
  for (int row = 0; row < kRows; ++row) weights[row * kColumns] = narrow_to_bf16(row == kRows - 1);
  Values input = Random(6).values(kColumns, 1);
  input[0] = 30000;
  Values actual = multiply(weights, kColumns, input),
         exact = multiply(weights, kColumns, input, reference::make_backend);
  CHECK(relative_error(actual, exact) < 0x1p-12);
  actual.pop_back();
  exact.pop_back();
  CHECK(relative_error(actual, exact) < 0x1p-12);
}

TEST(inputs_in_line_with_the_weights_do_not_overflow) {
  for (int columns : {1, 2, 4, 5, 31, 192, 1000}) {
    for (float input : {-1e15f, -3.0f, 1e-12f, 1.0f, 7e4f}) {
      describe_case("%d columns of %g", columns, double(input));
      const Values sums = multiply(std::vector(columns, narrow_to_bf16(0.75f)), columns, Values(columns, input));
      CHECK(close({sums[0] / input / float(columns)}, {0.75f}, 5e-4f));
    }
  }
}

TEST(inputs_of_zero_give_zero_and_one_that_is_not_finite_spoils_only_its_row) {
  Values input(4 * 40, 0);
  input[45] = NAN;
  input[119] = INFINITY;
  const Values sums = multiply(std::vector(40, narrow_to_bf16(2)), 40, input);
  CHECK(sums[0] == 0 && std::isnan(sums[1]) && !std::isfinite(sums[2]) && sums[3] == 0);
}

TEST(a_row_of_a_gemm_ignores_its_batch_and_the_threads) {
  for (Epilogue epilogue : kEpilogues) {
    Gemm gemm{300, 1030, LB_BF16, epilogue, LB_SILU, true};
    Values input = Random(4).values(110 * gemm.inputs, 2);
    for (size_t at = 0; at < input.size(); at += 1501) input[at] *= 3000;
    const Values all = gemm.run(lb::make_backend, input);
    for (int rows : {1, 2, 3, 5, 8, 23}) {
      gemm.threads = 1 + rows % 3;
      const Values last = gemm.run(lb::make_backend, {input.end() - rows * gemm.inputs, input.end()});
      CHECK(same_bits(last, {all.end() - rows * gemm.outputs, all.end()}));
    }
  }
}

// The kernel for many rows may add inputs to weights in 16 bits, where the one for a single row never does.
TEST(the_largest_inputs_and_weights_give_the_same_bits_alone_and_in_a_batch) {
  constexpr int kRows = 70, kTokens = 40;
  Random random(12);
  const auto with_spikes = [&](int rows, int columns) {
    Values values = random.values(rows * columns, 0.01f);
    for (int row = 0; row < rows; ++row) {
      for (int spike = 0; spike <= row % 5; ++spike) {
        values[row * columns + random.below(columns)] = random.below(2) ? 1.0f : -1.0f;
      }
    }
    return values;
  };
  for (int columns : {6, 32, 64, 96, 200}) {
    std::vector<BF16> weights;
    for (float weight : with_spikes(kRows, columns)) weights.push_back(narrow_to_bf16(weight));
    const Values input = with_spikes(kTokens, columns), all = multiply(weights, columns, input);
    for (int token = 0; token < kTokens; ++token) {
      describe_case("%d columns, token %d", columns, token);
      const Values alone = multiply(weights, columns, {&input[token * columns], &input[token * columns] + columns});
      CHECK(same_bits(alone, {&all[token * kRows], &all[token * kRows] + kRows}));
    }
  }
}

TEST(bf16_weights_of_any_size_come_back_to_15_bits_of_their_rows_largest) {
  // Each row spans 32 binary orders of magnitude, from the smallest rows that matter to the largest there are.
  constexpr int kColumns = 33;
  Random random(11);
  std::vector<BF16> weights;
  for (int top = -70; top <= 127; ++top) {
    for (int column = 0; column < kColumns; ++column) {
      weights.push_back({uint16_t(random.below(2) << 15 | (127 + top - column) << 7 | random.below(128))});
    }
  }
  weights.insert(weights.end(), kColumns, BF16{0});
  const int rows = int(weights.size()) / kColumns;
  weights.insert(weights.end(), kColumns, BF16{0x7f80});

  Values identity(kColumns * kColumns);
  for (int at = 0; at < kColumns; ++at) identity[at * kColumns + at] = 1;
  const Values columns = multiply(weights, kColumns, identity);
  for (int at = 0; at < rows * kColumns; ++at) {
    describe_case("row %d, column %d", at / kColumns, at % kColumns);
    const float error = columns[at % kColumns * (rows + 1) + at / kColumns] - widen(weights[at]);
    CHECK(std::fabs(error) <= 0x1p-15f * std::fabs(widen(weights[at / kColumns * kColumns])));
  }
  CHECK(std::isnan(columns[rows]));
}

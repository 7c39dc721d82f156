#include "test/cases.h"

using namespace lb;
using namespace lb::test;

TEST(products_agree_with_the_reference) {
  Random random(2);
  for (int format : {LB_F32, LB_F16, LB_BF16}) {
    for (Epilogue epilogue : kEpilogues) {
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 9, 13, 32, 77}) {
        const Product product{2 + random.below(rows < 7 ? 600 : 150),
                              2 + random.below(90),
                              format,
                              epilogue,
                              random.below(2),
                              random.below(2) == 0};
        const Values input = random.values(rows * product.inputs, 2);
        CHECK(close(product.run(lb::make_backend, input), product.run(reference::make_backend, input), 5e-5f));
      }
    }
  }
}

TEST(deep_products_of_many_rows_agree_with_the_reference) {
  const Product product{70, 4099, LB_BF16, Epilogue::kNone, LB_SILU, true};
  const Values input = Random(3).values(131 * product.inputs, 1);
  CHECK(close(product.run(lb::make_backend, input), product.run(reference::make_backend, input), 5e-5f));
}

TEST(a_row_of_a_product_ignores_its_batch_and_the_threads) {
  for (Epilogue epilogue : kEpilogues) {
    Product product{300, 1030, LB_BF16, epilogue, LB_SILU, true};
    const Values input = Random(4).values(110 * product.inputs, 2);
    const Values all = product.run(lb::make_backend, input);
    for (int rows : {1, 2, 3, 5, 8, 23}) {
      product.threads = 1 + rows % 3;
      const Values last = product.run(lb::make_backend, {input.end() - rows * product.inputs, input.end()});
      CHECK(same_bits(last, {all.end() - rows * product.outputs, all.end()}));
    }
  }
}

TEST(bf16_weights_of_any_size_come_back_exactly) {
  // Each row spans 32 binary orders of magnitude, from the smallest rows that matter to the largest there are.
  constexpr int kColumns = 33;
  const Config config = SmallModel().config();
  const auto backend = lb::make_backend(config);
  Random random(11);
  std::vector<BF16> weights;
  for (int top = -70; top <= 127; ++top) {
    for (int column = 0; column < kColumns; ++column) {
      weights.push_back({uint16_t(random.below(2) << 15 | (127 + top - column) << 7 | random.below(128))});
    }
  }
  weights.insert(weights.end(), kColumns, BF16{0});
  const int rows = int(weights.size()) / kColumns;
  const auto matrix = backend->make_matrix(rows + 1, kColumns, {});
  matrix->write({0, 0, LB_BF16, 0, rows, kColumns, false}, weights.data());
  const std::vector<BF16> infinite(kColumns, BF16{0x7f80});
  matrix->write({0, 0, LB_BF16, rows, 1, kColumns, false}, infinite.data());

  Values identity(kColumns * kColumns);
  for (int at = 0; at < kColumns; ++at) identity[at * kColumns + at] = 1;
  const auto in = backend->make_activations(kColumns), out = backend->make_activations(rows + 1);
  in->assign(identity);
  backend->project(*out, *in, {matrix.get(), nullptr});
  const Values columns = out->values();
  for (int at = 0; at < int(weights.size()); ++at) {
    describe_case("row %d, column %d", at / kColumns, at % kColumns);
    CHECK(columns[at % kColumns * (rows + 1) + at / kColumns] == widen(weights[at]));
  }
  CHECK(std::isnan(columns[rows]));
}

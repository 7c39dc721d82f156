// Integer weights, the quantized cache and experts.
#include "test/cases.h"

using namespace lb;
using namespace lb::test;

namespace {

Gemm quantized_gemm(Random& random, int format, Epilogue epilogue, int most_outputs) {
  Gemm gemm{2 + random.below(most_outputs), 2 + random.below(200), LB_BF16, epilogue,
            LB_SILU + random.below(2),      random.below(2) == 0};
  gemm.quantized_format = format;
  if (format == LB_INT8) return gemm;
  gemm.group_size = 32 << random.below(3);
  gemm.inputs = gemm.group_size * (1 + random.below(3));
  gemm.shuffled = random.below(2);
  return gemm;
}

}  // namespace

TEST(quantized_gemms_agree_with_the_reference) {
  Random random(2);
  for (int format : {LB_INT4, LB_INT8}) {
    for (Epilogue epilogue : kEpilogues) {
      for (int rows : {1, 2, 3, 4, 5, 6, 7, 13, 32, 200}) {
        const Gemm gemm = quantized_gemm(random, format, epilogue, rows < 7 ? 400 : 100);
        const Values input = exact_inputs(random, rows, gemm.inputs);
        CHECK(close(gemm.run(lb::make_backend, input), gemm.run(reference::make_backend, input), 5e-5f));
      }
    }
  }
}

TEST(the_largest_integer_sums_do_not_overflow) {
  const Config config = SmallModel().config();
  const auto backend = lb::make_backend(config);
  const auto in = backend->make_activations(32), out = backend->make_activations(1);
  const auto bytes = backend->make_matrix({1, 32, LB_INT8}),
             nibbles = backend->make_matrix({1, 32, LB_INT4, false, 32});
  bytes->write({0, LB_F32, 0, 1, 32, false}, Values(32, 15).data());
  const uint32_t words[] = {~0u, ~0u, ~0u, ~0u};
  const uint8_t zero = 0;
  const float scale = 1;
  nibbles->write_codes({0, 1, words, &zero, &scale, 4, 1, nullptr});
  for (const Weight* weight : {bytes.get(), nibbles.get()}) {
    for (float input : {1.0f, -1.0f, 0.0f}) {
      in->assign(Values(32, input));
      backend->linear({out.get(), in.get(), weight});
      CHECK(close(out->values(), {480 * input}, 1e-6f));
    }
    Values spoiled(32, 1);
    spoiled[17] = NAN;
    in->assign(spoiled);
    backend->linear({out.get(), in.get(), weight});
    CHECK(std::isnan(out->values()[0]));
  }
}

TEST(a_row_of_a_quantized_gemm_ignores_its_batch_and_the_threads) {
  Random random(4);
  for (int format : {LB_INT4, LB_INT8}) {
    Gemm gemm = quantized_gemm(random, format, Epilogue::kGatedActivation, 300);
    const Values input = random.values(210 * gemm.inputs, 2);
    const Values all = gemm.run(lb::make_backend, input);
    for (int rows : {1, 2, 3, 5, 8, 23}) {
      gemm.threads = 1 + rows % 3;
      const Values last = gemm.run(lb::make_backend, {input.end() - rows * gemm.inputs, input.end()});
      CHECK(same_bits(last, {all.end() - rows * gemm.outputs, all.end()}));
    }
  }
}

TEST(a_cache_scale_spans_the_values_with_an_unrounded_zero) {
  const float values[] = {-1.25f, 0.3f, 6.25f, 2};
  const CacheScale scale(values, 4, 4);
  uint8_t codes[4];
  scale.encode(values, 4, codes);
  CHECK(widen(scale.scale) == 0.5f && widen(scale.zero) == -1.25f);
  CHECK(codes[0] == 0 && codes[1] == 3 && codes[2] == 15 && codes[3] == 6);
}

TEST(attention_over_a_quantized_cache_agrees_with_the_reference) {
  struct Case {
    int heads, kv_heads, head_size, block_size, window, length;
  };
  for (const Case& each : {Case{3, 1, 64, 16, LB_NONE, 300}, Case{2, 2, 128, 32, LB_NONE, 70},
                           Case{7, 1, 16, 48, 41, 290}, Case{4, 2, 80, 64, 1, 40}, Case{1, 1, 256, 16, LB_NONE, 40}}) {
    for (int format : {LB_INT4, LB_INT8}) {
      SmallModel model =
          attention_model(each.heads, each.kv_heads, each.head_size, each.block_size, each.window, format);
      model.learned_positions = 4096;  // rope's last bit could round a key the other way
      const std::vector<int> lengths{each.length, 1, 33};
      const Values actual = run_attention(lb::make_backend, model, lengths, 90);
      CHECK(close(actual, run_attention(reference::make_backend, model, lengths, 1000), 1e-4f));
      model.settings.threads = 3;
      CHECK(same_bits(run_attention(lb::make_backend, model, lengths, 3), actual));
    }
  }
}

TEST(experts_agree_with_the_reference) {
  for (int format : {int{LB_NONE}, int{LB_INT4}, int{LB_INT8}}) {
    for (int rows : {1, 5, 70}) {
      SmallModel model = with_moe(rows == 5 ? 40 : 6, rows == 5 ? 8 : 2);
      model.renormalize_experts = rows != 5;
      model.quantized_format = format;
      model.group_size = 32;
      // With 4 or 8 bits, the second GEMM's inputs are rounded to bytes.
      CHECK(close(run_moe(lb::make_backend, model, rows), run_moe(reference::make_backend, model, rows),
                  format == LB_NONE ? 3e-3f : 0.2f));
    }
  }
}

#include "test/cuda/support.h"

using namespace lb;
using namespace lb::test;

namespace {

// One pack, a part of a warp, odd widths, and more than a block of threads covers in one pass.
constexpr int kWidths[] = {1, 8, 42, 264, 1027, 8200};

SmallModel model_of(int format, int width) {
  describe_case("format %d, width %d", format, width);
  SmallModel model = on_gpu(format);
  model.hidden_size = width;
  model.vocab_size = 11;
  return model;
}

}  // namespace

TEST(embedding_is_exact) {
  for (int format : kFormats) {
    for (int width : kWidths) {
      const SmallModel model = model_of(format, width);
      StepData data = ragged_step(model, 5);
      for (bool learned_positions : {false, true}) {
        CHECK(agrees(0, [&](MakeBackend make) {
          const InStep in(make, model, data);
          Random random(1);
          const auto tokens = in.matrix(random.weights(11 * width, 1, 2), width);
          const auto positions = in.matrix(random.weights(60 * width, 1, -2), width);
          const auto out = in.backend->make_residual(width);
          in.backend->embed({out.get(), tokens.get(), learned_positions ? positions.get() : nullptr, 1.7f});
          return out->values();
        }));
      }
    }
  }
}

TEST(norms_agree_and_keep_the_residual_in_f32) {
  for (int format : kFormats) {
    for (int width : kWidths) {
      const SmallModel model = model_of(format, width);
      for (int variant = 0; variant < 6; ++variant) {
        const bool layer_norm = variant % 2, added = variant / 2 == 1, is_residual = variant < 4;
        const auto run = [&](MakeBackend make) {
          const InStep in(make, model, ragged_step(model, 1));
          Random random(2);
          const auto input = is_residual ? in.backend->make_residual(width) : in.backend->make_activations(width);
          const auto out = in.backend->make_activations(width);
          // The mean is large, so a variance computed in one pass would lose precision.
          input->assign(is_residual ? random.values(3 * width, 4, 100) : random.weights(3 * width, 4, 100));
          const auto delta = in.rows(random.weights(3 * width, 1, 2), width);
          const auto weight = make_vector(*in.backend, random.weights(width, 0.5f, 1));
          const auto bias = make_vector(*in.backend, random.weights(width, 1));
          // 0.75 times a 16-bit value is exact in f32, so a fused multiply-add gives the same bits.
          in.backend->norm({out.get(), input.get(), added ? delta.get() : nullptr, weight.get(),
                            layer_norm ? bias.get() : nullptr, 1e-5f, 0.75f});
          return std::pair(out->values(), input->values());
        };
        const auto actual = run(lb::make_backend), expected = run(reference::make_backend);
        CHECK(close(actual.first, expected.first, 1.1f * rounding(format)));
        CHECK(same_bits(actual.second, expected.second));
      }
    }
  }
}

TEST(gemms_and_activations_agree) {
  Random random(3);
  for (int format : kFormats) {
    for (Epilogue epilogue : kEpilogues) {
      for (const auto& [rows, outputs, inputs] :
           {std::tuple(1, 64, 64), {2, 3, 7}, {5, 75, 42}, {33, 40, 129}, {3, 2056, 16}, {2, 301, 1024}}) {
        for (bool biased : {false, true}) {
          const Gemm gemm{outputs, inputs, format, epilogue, random.below(2) ? LB_SILU : LB_GELU_TANH, biased, format};
          const Values input = random.weights(rows * inputs, 2);
          // cuBLASLt may round both before and after adding a bias. An activation amplifies that, and rounds again.
          const float tolerance = ((biased ? 4 : 1.1f) + (epilogue == Epilogue::kNone ? 0 : 5)) * rounding(format);
          CHECK(agrees(tolerance, [&](MakeBackend make) { return gemm.run(make, input); }));
        }
      }
    }
  }
}

TEST(slabs_of_every_format_and_direction_arrive_exactly) {
  constexpr int kColumns = 300, kSlabRows = 3;
  for (int format : kFormats) {
    SmallModel model = model_of(format, kColumns);
    StepData data;
    const std::vector<int32_t> table{0, 1};
    model.vocab_size = 6 * kSlabRows;
    data.add_chunk(Random(4).permutation(model.vocab_size), table.data(), 16, 0, model.vocab_size);
    CHECK(agrees(0, [&](MakeBackend make) {
      const InStep in(make, model, data);
      const auto matrix = in.backend->make_matrix({model.vocab_size, kColumns, format});
      Random random(5);
      for (int slab : random.permutation(6)) {
        const Values values = random.weights(kSlabRows * kColumns, 1, 2);
        std::vector<uint16_t> halves;
        for (float value : values)
          halves.push_back(slab / 2 == LB_F16 ? narrow(value).bits : narrow_to_bf16(value).bits);
        matrix->write({0, slab / 2, slab * kSlabRows, kSlabRows, kColumns, slab % 2},
                      slab / 2 == LB_F32 ? static_cast<const void*>(values.data()) : halves.data());
      }
      const auto out = in.backend->make_residual(kColumns);
      in.backend->embed({out.get(), matrix.get()});
      return out->values();
    }));
  }
}

TEST(sampled_rows_are_kept_exactly) {
  for (int width : {1, 42, 264}) {
    const SmallModel model = model_of(LB_BF16, width);
    for (bool residual : {false, true}) {
      CHECK(agrees(0, [&](MakeBackend make) {
        const InStep in(make, model, ragged_step(model, 70));
        const auto rows = residual ? in.backend->make_residual(width) : in.backend->make_activations(width);
        rows->assign(Random(6).weights(int(in.step.rows.size()) * width, 1));
        in.backend->reserve_workspace(*rows);
        in.backend->select_sampled_rows(*rows);
        return rows->values();
      }));
    }
  }
}

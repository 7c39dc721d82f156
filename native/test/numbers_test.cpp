#include "cpu/simd.h"
#include "test/support.h"

using namespace lb;
using namespace lb::cpu;
using namespace lb::test;

TEST(half_formats_have_their_known_values) {
  CHECK(widen(F16{0x3c00}) == 1 && widen(F16{0xc100}) == -2.5f && widen(F16{0x7bff}) == 65504);
  CHECK(widen(F16{1}) == 0x1p-24f && std::isinf(widen(F16{0x7c00})) && std::isnan(widen(F16{0x7c01})));
  CHECK(widen(BF16{0x3f80}) == 1 && widen(BF16{0xc020}) == -2.5f);
  CHECK(narrow(1 + 0x1p-11f).bits == 0x3c00 && narrow(1 + 0x3p-11f).bits == 0x3c02);
}

TEST(every_finite_f16_survives_both_conversions) {
  for (uint32_t bits = 0; bits < 0x10000; ++bits) {
    if ((bits & 0x7c00) == 0x7c00) continue;
    F16 halves[kLanes];
    std::fill_n(halves, kLanes, F16{uint16_t(bits)});
    CHECK(narrow(widen(halves[0])).bits == bits);
    CHECK(load(halves)[kLanes - 1] == widen(halves[0]));
  }
}

TEST(vector_stores_round_and_saturate_as_scalar_ones_do) {
  Random random(1);
  for (float spread : {1e-6f, 1.0f, 1e4f, 1e9f}) {
    for (float value : random.values(500, spread)) {
      F16 halves[kLanes];
      store(halves, splat(value));
      CHECK(halves[kLanes - 1].bits == narrow(value).bits && std::isfinite(widen(halves[0])));
    }
  }
}

TEST(exp2_is_accurate_and_keeps_its_edges) {
  for (float x = -99; x < 120; x += 0.0371f) CHECK(std::fabs(cpu::exp2(splat(x))[0] / std::exp2(double(x)) - 1) < 4e-7);
  CHECK(cpu::exp2(splat(0))[0] == 1 && cpu::exp2(splat(-101))[0] == 0 && cpu::exp2(splat(-INFINITY))[0] == 0);
  CHECK(std::isnan(cpu::exp2(splat(NAN))[0]) && std::isfinite(cpu::exp2(splat(INFINITY))[0]));
}

// The AVX-512 intrinsics that the kernels use, through SIMDe, for testing them on a processor without.
#pragma once

#include <simde/x86/avx512/fmadd.h>
#include <simde/x86/f16c.h>

#include <cstring>

namespace lb::cpu {

// SIMDe converts f16 only half a vector at a time. The kernels' mask is always full.

inline simde__m512 _mm512_fmadd_ps(simde__m512 a, simde__m512 b, simde__m512 c) {
  return simde_mm512_fmadd_ps(a, b, c);
}

inline simde__m512 _mm512_maskz_cvtph_ps(int, simde__m256i packed) {
  simde__m128i in[2];
  std::memcpy(in, &packed, sizeof in);
  const simde__m256 out[] = {simde_mm256_cvtph_ps(in[0]), simde_mm256_cvtph_ps(in[1])};
  simde__m512 whole;
  std::memcpy(&whole, out, sizeof whole);
  return whole;
}

inline simde__m256i _mm512_maskz_cvtps_ph(int, simde__m512 whole, int) {
  simde__m256 in[2];
  std::memcpy(in, &whole, sizeof in);
  const simde__m128i out[] = {simde_mm256_cvtps_ph(in[0], 0), simde_mm256_cvtps_ph(in[1], 0)};
  simde__m256i packed;
  std::memcpy(&packed, out, sizeof packed);
  return packed;
}

}  // namespace lb::cpu

// Stands in for cuda/ptx/ptx.cuh, which says what each function does.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

namespace shim {

char* shared_memory();
void copy_async(void* shared, const void* global, bool wanted, Site site = {});
void commit_copies();
void wait_copies(int pending);
void ldmatrix(uint32_t (&to)[4], const void* shared, Site site = {});
void ldmatrix_transposed(uint32_t (&to)[4], const void* shared, Site site = {});
void mma(bool f16, float* sums, const uint32_t* a, uint32_t b0, uint32_t b1, Site site);

}  // namespace shim

namespace lb::cuda {

using shim::commit_copies, shim::copy_async, shim::ldmatrix, shim::ldmatrix_transposed, shim::shared_memory;

template <int Pending>
void wait_copies() {
  shim::wait_copies(Pending);
}

template <class T>
void mma(float (&sums)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, shim::Site site = {}) {
  shim::mma(std::is_same_v<T, __half>, sums, a, b0, b1, site);
}

template <class T, class Operation>
uint32_t on_pairs(uint32_t a, uint32_t b, Operation operation) {
  const auto half = [&](int shift) -> uint32_t {
    const auto value = [shift](uint32_t pair) { return widen(decltype(T::value){uint16_t(pair >> shift)}); };
    const float result = operation(value(a), value(b));
    return std::is_same_v<T, __half> ? __float2half_rn(result).value.bits : narrow_to_bf16(result).bits;
  };
  return half(0) | half(16) << 16;
}

template <class T>
uint32_t subtract_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](float x, float y) { return x - y; });
}

template <class T>
uint32_t multiply_pairs(uint32_t a, uint32_t b) {
  return on_pairs<T>(a, b, [](float x, float y) { return x * y; });
}

inline float fast_exp2(float power) { return power < -126 ? 0 : exp2f(power); }

}  // namespace lb::cuda

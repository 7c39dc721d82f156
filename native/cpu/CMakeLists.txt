# The slowest to compile come first, so that a parallel build ends sooner.
add_library(kernels OBJECT
  quantized_attention.cpp
  float_attention.cpp
  quantized_gemm.cpp
  int16_gemm.cpp
  int16_attention.cpp
  float_gemm.cpp
  cpu_backend.cpp
  encoder_attention.cpp
  encoder.cpp
  attention_layers.cpp
  gated_delta.cpp
  latent.cpp
  moe.cpp
  plain_matrix.cpp
  float_matrix.cpp
  quantized_matrix.cpp
  gemm_inputs.cpp
  matrix.cpp
  pages.cpp
  prefaulter.cpp
  rowwise.cpp
  sampler.cpp
  int16_matrix.cpp
  tensors.cpp
  thread_pool.cpp)

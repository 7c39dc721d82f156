# The slowest to compile come first, so that a parallel build ends sooner.
add_library(kernels OBJECT
  quantized_attention.cpp
  float_attention.cpp
  integer_product.cpp
  short_product.cpp
  float_product.cpp
  cpu_backend.cpp
  experts.cpp
  float_matrix.cpp
  integer_matrix.cpp
  matrix.cpp
  pages.cpp
  rowwise.cpp
  sampler.cpp
  short_matrix.cpp
  tensors.cpp
  thread_pool.cpp)

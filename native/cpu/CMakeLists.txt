# The slowest to compile come first, so that a parallel build ends sooner.
add_library(kernels OBJECT
  attention.cpp
  matmul.cpp
  cpu_backend.cpp
  packed_matrix.cpp
  pages.cpp
  rowwise.cpp
  sampler.cpp
  tensors.cpp
  thread_pool.cpp)

add_executable(native_tests
  api_test.cpp
  attention_test.cpp
  cases.cpp
  encoder_test.cpp
  gemm_test.cpp
  harness.cpp
  layers_test.cpp
  model_test.cpp
  numbers_test.cpp
  prefaulter_test.cpp
  quantized_test.cpp
  ranks_test.cpp
  resize_test.cpp
  sampler_test.cpp
  thread_pool_test.cpp)
target_link_libraries(native_tests PRIVATE graph image kernels reference)
# Only the kernels need to be fast, and this halves the wait for the rest.
target_compile_options(native_tests PRIVATE -O1)

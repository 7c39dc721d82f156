cmake_minimum_required(VERSION 3.16)
project(llmbench LANGUAGES CXX)

set(LLMBENCH_BACKEND cpu CACHE STRING "cpu, cuda, or shim: the CUDA sources on the CPU, for tests")
set(LLMBENCH_TARGET "" CACHE STRING "Compiler flags that choose the instruction set; empty for this processor")
set(LLMBENCH_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
option(LLMBENCH_WERROR "Treat warnings as errors" OFF)
option(LLMBENCH_TESTS "Build the test executable" OFF)
option(LLMBENCH_BENCHMARKS "Build the back end's measuring program" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(LLMBENCH_TARGET)
  separate_arguments(target_flags UNIX_COMMAND "${LLMBENCH_TARGET}")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  set(target_flags -mcpu=native)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "x86_64")
  # Compilers keep plain loops to 256 bits for fear of slowing the clock, which the GEMMs have done already.
  set(target_flags -march=native -mprefer-vector-width=512)
else()
  set(target_flags -march=native)
endif()

# A multiply-add that the compiler fuses in one loop and not in another would make results depend on the batch.
set(cxx_flags ${target_flags} -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(LLMBENCH_WERROR)
  list(APPEND cxx_flags -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
if(LLMBENCH_SANITIZE)
  add_compile_options(-fsanitize=${LLMBENCH_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${LLMBENCH_SANITIZE})
endif()

find_package(Threads REQUIRED)
if(LLMBENCH_BACKEND STREQUAL "cuda")
  cmake_minimum_required(VERSION 3.18)
  set(CMAKE_CUDA_ARCHITECTURES 80 90 CACHE STRING "The GPUs to compile for")
  set(CMAKE_CUDA_STANDARD 17)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  find_package(CUDAToolkit 12 REQUIRED)
endif()

include_directories(. include)
link_libraries(Threads::Threads)

# Each back end's folder defines `kernels`.
if(LLMBENCH_BACKEND MATCHES "^(cuda|shim)$")
  add_subdirectory(cuda)
elseif(LLMBENCH_BACKEND STREQUAL "cpu")
  add_subdirectory(cpu)
else()
  message(FATAL_ERROR "LLMBENCH_BACKEND must be cpu, cuda or shim")
endif()

add_library(graph OBJECT
  api.cpp
  graph/config.cpp
  graph/binder.cpp
  graph/decoder.cpp
  graph/encoder.cpp
  graph/model.cpp
  graph/packed_tensor.cpp
  graph/piece.cpp
  graph/ranks.cpp
  graph/step.cpp
  graph/weight_store.cpp)
add_library(reference STATIC EXCLUDE_FROM_ALL
  reference/encoder.cpp
  reference/moe.cpp
  reference/reference_backend.cpp
  reference/sampling.cpp
  reference/seeded.cpp
  reference/small_model.cpp)

add_library(image OBJECT image/resize.cpp)

add_library(llmbench MODULE)
target_link_libraries(llmbench PRIVATE graph image kernels)
set_target_properties(llmbench PROPERTIES PREFIX "lib" SUFFIX ".so")
if(NOT APPLE)
  # Ending a worker unloads the library, which would crash a thread of the pool that is still in it.
  target_link_options(llmbench PRIVATE -Wl,-z,nodelete)
endif()

if(LLMBENCH_TESTS)
  if(LLMBENCH_BACKEND STREQUAL "cpu")
    add_subdirectory(test)
  else()
    add_subdirectory(test/cuda)
  endif()
endif()
if(LLMBENCH_BENCHMARKS)
  add_subdirectory(benchmarks)
endif()

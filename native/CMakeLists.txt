cmake_minimum_required(VERSION 3.16)
project(llmbench LANGUAGES CXX)

set(LLMBENCH_TARGET "" CACHE STRING "Compiler flags that choose the instruction set; empty for this processor")
set(LLMBENCH_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined or thread")
option(LLMBENCH_WERROR "Treat warnings as errors" OFF)
option(LLMBENCH_TESTS "Build the test executable" OFF)
option(LLMBENCH_BENCHMARKS "Build the program that measures this machine's limits" OFF)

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
else()
  set(target_flags -march=native)
endif()

# A multiply-add that the compiler fuses in one loop and not in another would make results depend on the batch.
add_compile_options(${target_flags} -ffp-contract=off -fno-math-errno -Wall -Wextra)
if(LLMBENCH_WERROR)
  add_compile_options(-Werror)
endif()
if(LLMBENCH_SANITIZE)
  add_compile_options(-fsanitize=${LLMBENCH_SANITIZE} -fno-sanitize-recover=all -g1)
  add_link_options(-fsanitize=${LLMBENCH_SANITIZE})
endif()

find_package(Threads REQUIRED)

# The slowest to compile come first, so that a parallel build ends sooner.
add_library(engine OBJECT
  cpu/attention.cpp
  cpu/matmul.cpp
  cpu/cpu_backend.cpp
  cpu/packed_matrix.cpp
  cpu/pages.cpp
  cpu/rowwise.cpp
  cpu/sampler.cpp
  cpu/tensors.cpp
  cpu/thread_pool.cpp
  model/config.cpp
  model/decoder.cpp
  model/step.cpp
  model/weight_store.cpp
  api.cpp)
target_include_directories(engine PUBLIC . include)
target_link_libraries(engine PUBLIC Threads::Threads)

add_library(llmbench MODULE)
target_link_libraries(llmbench PRIVATE engine)
set_target_properties(llmbench PROPERTIES PREFIX "lib" SUFFIX ".so")
if(NOT APPLE)
  # Ending a worker unloads the library, which would crash a thread of the pool that is still in it.
  target_link_options(llmbench PRIVATE -Wl,-z,nodelete)
endif()

if(LLMBENCH_TESTS)
  add_subdirectory(test)
endif()
if(LLMBENCH_BENCHMARKS)
  add_executable(limits benchmarks/limits.cpp cpu/pages.cpp)
  target_include_directories(limits PRIVATE . include)
  target_link_libraries(limits PRIVATE Threads::Threads)
endif()

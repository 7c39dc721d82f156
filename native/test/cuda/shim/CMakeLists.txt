# Runs CUDA sources on the CPU, as an sm_86 GPU would if it took every liberty that it is allowed.
add_library(cuda_shim STATIC cublas.cpp device.cpp fiber.cpp grid.cpp instructions.cpp launch.cpp memory.cpp nccl.cpp
  streams.cpp)
target_include_directories(cuda_shim PUBLIC include)
target_compile_options(cuda_shim PUBLIC -fno-strict-aliasing -Wno-unknown-pragmas)
# It checks the addresses that it is given by itself, and is several times faster without the sanitizers.
target_compile_options(cuda_shim PRIVATE -O3 -fno-sanitize=all)
if(LLMBENCH_SANITIZE MATCHES "address")
  target_compile_definitions(cuda_shim PUBLIC LB_SHIM_ASAN)
endif()
if(LLMBENCH_SANITIZE MATCHES "undefined")
  target_compile_definitions(cuda_shim PUBLIC LB_SHIM_UBSAN)
endif()

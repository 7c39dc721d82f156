// The NCCL calls that we use. NCCL is loaded at run time, so that a single GPU needs neither it nor its header.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

struct ncclComm;

namespace lb::cuda {

// Each call returns 0 for success.
struct NcclApi {
  enum Type { kInt32 = 2, kFloat16 = 6, kFloat32 = 7, kBfloat16 = 9 };
  enum Reduction { kSum = 0 };

  int (*init_all)(ncclComm** communicators, int count, const int* devices);
  int (*abort)(ncclComm*);
  int (*all_reduce)(const void* from, void* to, size_t count, Type, Reduction, ncclComm*, cudaStream_t);
  int (*all_gather)(const void* from, void* to, size_t count, Type, ncclComm*, cudaStream_t);
  int (*broadcast)(const void* from, void* to, size_t count, Type, int root, ncclComm*, cudaStream_t);
  const char* (*error_string)(int);
};

// Throws if NCCL is not installed. The test shim has a definition of its own.
const NcclApi& nccl();

}  // namespace lb::cuda

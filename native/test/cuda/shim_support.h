// For the tests that the shim itself is as strict as it claims.
#pragma once

#include <cuda_runtime.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cstdio>
#include <string>

#include "test/harness.h"

namespace lb::test {

inline cudaStream_t stream() {
  static cudaStream_t only = nullptr;
  if (!only) cudaStreamCreateWithFlags(&only, cudaStreamNonBlocking);
  return only;
}

template <class T = int>
T* on_device(size_t count = 64) {
  T* memory = nullptr;
  cudaMalloc(&memory, count * sizeof(T));
  return memory;
}

template <class T = int>
T* pinned(size_t count = 64) {
  T* memory = nullptr;
  cudaMallocHost(&memory, count * sizeof(T));
  return memory;
}

template <class Body>
void run_body(Body body) {
  body();
}

// Enqueues a lambda as a kernel. Its captures are the kernel's argument.
template <class Body>
void launch(dim3 blocks, dim3 threads, size_t shared_bytes, Body body) {
  const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream()};
  cudaLaunchKernelEx(&config, run_body<Body>, body);
}

inline bool finished() { return cudaStreamSynchronize(stream()) == cudaSuccess; }

// Whether `body` ends in an error or a crash whose message has these words. Neither can be undone, so it gets a process
// of its own.
inline bool fails(const char* words, const std::function<void()>& body) {
  int ends[2];
  CHECK(pipe(ends) == 0);
  std::fflush(stdout);
  const pid_t child = fork();
  if (child == 0) {
    const rlimit no_core{};
    setrlimit(RLIMIT_CORE, &no_core);
    dup2(ends[1], STDERR_FILENO);
    body();
    std::fputs(cudaGetErrorString(cudaStreamSynchronize(stream())), stderr);
    _exit(0);
  }
  ::close(ends[1]);
  std::string output;
  for (char letter; read(ends[0], &letter, 1) == 1;) output += letter;
  ::close(ends[0]);
  int status = 0;
  waitpid(child, &status, 0);
  if (status != 0) output += " (crashed)";
  describe_case("%s", output.c_str());
  return output.find(words) != std::string::npos;
}

}  // namespace lb::test

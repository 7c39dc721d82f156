#include "cuda/runtime.h"

#include <chrono>
#include <string>
#include <thread>

#include "graph/require.h"

namespace lb::cuda {
namespace {

// A collective whose peer has failed never ends, so with several ranks a wait must poll.
template <class Query>
cudaError_t poll(const Communicator& communicator, Query query) {
  for (;; std::this_thread::sleep_for(std::chrono::microseconds(20))) {
    const cudaError_t status = query();
    if (status != cudaErrorNotReady) return status;
    cudaGetLastError();
    communicator.throw_if_failed();
  }
}

}  // namespace

void check(cudaError_t status, const char* doing) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears the error, which a library would otherwise report as its own
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(std::string("CUDA ran out of memory while ") + doing);
  throw std::runtime_error(std::string("CUDA failed while ") + doing + ": " + cudaGetErrorString(status) + " (" +
                           cudaGetErrorName(status) + ")");
}

int device_attribute(cudaDeviceAttr attribute) {
  int device = 0, value = 0;
  check(cudaGetDevice(&device), "finding the GPU");
  check(cudaDeviceGetAttribute(&value, attribute, device), "asking about the GPU");
  return value;
}

template <Place Where>
void Memory<Where>::reserve(size_t bytes) {
  if (bytes <= size_) return;
  bytes_.reset();
  size_ = 0;
  void* allocated = nullptr;
  if (Where == Place::kDevice) {
    check(cudaMalloc(&allocated, bytes), "allocating on the GPU");
  } else {
    check(cudaMallocHost(&allocated, bytes), "pinning host memory");
  }
  bytes_.reset(allocated);
  size_ = bytes;
}

template class Memory<Place::kDevice>;
template class Memory<Place::kPinnedHost>;

Stream::Stream(const Communicator* communicator) : communicator_(communicator) {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "starting on the GPU");
  stream_.reset(stream);
}

void Stream::copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) const {
  if (bytes > 0) check(cudaMemcpyAsync(to, from, bytes, direction, *this), "copying");
}

void Stream::wait() const {
  check(communicator_ ? poll(*communicator_, [&] { return cudaStreamQuery(*this); }) : cudaStreamSynchronize(*this),
        "waiting for the GPU");
}

Event::Event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventBlockingSync), "making an event");
  event_.reset(event);
}

void Event::record(const Stream& stream) { check(cudaEventRecord(event_.get(), stream), "recording an event"); }

void Event::wait(const Stream& stream) const {
  const cudaEvent_t event = event_.get();
  check(stream.communicator() ? poll(*stream.communicator(), [&] { return cudaEventQuery(event); })
                              : cudaEventSynchronize(event),
        "running a step");
}

float Event::milliseconds_since(const Event& earlier) const {
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "timing a step");
  return milliseconds;
}

CudaGraph::CudaGraph(const Stream& stream, const std::function<void()>& enqueue) {
  // Another engine's thread may be allocating meanwhile, which the default mode forbids.
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeThreadLocal), "capturing a CUDA graph");
  std::exception_ptr failure;
  try {
    enqueue();
  } catch (...) {
    failure = std::current_exception();  // the stream must leave capture either way
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream, &recorded);
  const Owned<cudaGraph_t, cudaGraphDestroy> graph(recorded);
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a CUDA graph");

  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, recorded, 0), "instantiating a CUDA graph");
  executable_.reset(executable);
  // Otherwise the first replay would upload the graph, inside a step.
  check(cudaGraphUpload(executable, stream), "instantiating a CUDA graph");
}

void CudaGraph::replay(const Stream& stream) const {
  check(cudaGraphLaunch(executable_.get(), stream), "replaying a CUDA graph");
}

}  // namespace lb::cuda

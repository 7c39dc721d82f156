// Owners of the CUDA runtime's resources. A failed call throws.
#pragma once

#include <cuda_runtime.h>

#include <functional>
#include <memory>
#include <type_traits>

#include "graph/communicator.h"

namespace lb::cuda {

// `doing` completes "CUDA failed while ...".
void check(cudaError_t status, const char* doing);

int device_attribute(cudaDeviceAttr attribute);

// Releasing ignores errors: after a fault every call fails, and the first failure has been reported.
template <auto Release>
struct Releaser {
  template <class Handle>
  void operator()(Handle handle) const {
    Release(handle);
  }
};

template <class Handle, auto Release>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, Releaser<Release>>;

enum class Place { kDevice, kPinnedHost };

// Uninitialized bytes, aligned to 256.
template <Place Where>
class Memory {
 public:
  // Grows to at least `bytes`. If that takes a new allocation, the contents are lost, so nothing may be using them.
  void reserve(size_t bytes);

  size_t size() const { return size_; }
  template <class T = char>
  T* data() const {
    return static_cast<T*>(bytes_.get());
  }

 private:
  static void release(void* bytes) { Where == Place::kDevice ? cudaFree(bytes) : cudaFreeHost(bytes); }

  Owned<void*, release> bytes_;
  size_t size_ = 0;
};

using DeviceMemory = Memory<Place::kDevice>;
using PinnedMemory = Memory<Place::kPinnedHost>;

class Stream {
 public:
  // With a communicator, no wait outlasts the failure of another rank.
  explicit Stream(const Communicator* communicator = nullptr);

  operator cudaStream_t() const { return stream_.get(); }
  void copy(void* to, const void* from, size_t bytes, cudaMemcpyKind direction) const;
  void wait() const;
  const Communicator* communicator() const { return communicator_; }

 private:
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  const Communicator* communicator_;
};

class Event {
 public:
  Event();

  void record(const Stream& stream);
  // Sleeps rather than spins, which leaves the core to the server.
  void wait(const Stream& stream) const;
  float milliseconds_since(const Event& earlier) const;

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

// Captures the work that `enqueue` puts on a stream, with its arguments frozen. Capturing runs none of that work.
class CudaGraph {
 public:
  CudaGraph(const Stream& stream, const std::function<void()>& enqueue);

  void replay(const Stream& stream) const;

 private:
  Owned<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
};

}  // namespace lb::cuda

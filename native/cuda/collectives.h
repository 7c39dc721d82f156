#pragma once

#include <vector>

#include "cuda/nccl_api.h"
#include "cuda/runtime.h"

namespace lb::cuda {

// Ranks that are GPUs: rank r is device r. Each calls these from its own thread, and they work in place.
class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(int ranks);
  ~NcclCommunicator() override;

  void sum(int rank, void* values, size_t count, int format, const Stream& stream);
  // Rank r gives the `count` values from r * count on.
  void gather(int rank, float* values, size_t count, const Stream& stream);
  void copy_from_first(int rank, int* values, size_t count, const Stream& stream);
  // For `enqueue`, which starts collectives. A collective spins on its GPU until every rank has started it, and in one
  // process a call that waits for that GPU (loading a kernel, allocating, launching into a full queue) can hold up the
  // ranks that have not. So while any rank is starting one, no rank may do anything else.
  template <class Enqueue>
  void together(Enqueue&& enqueue) {
    barrier();
    enqueue();
    barrier();
  }
  // Also ends any of the rank's collectives that still wait for a peer. Its graphs must be destroyed first.
  void leave(int rank) noexcept;

 private:
  std::vector<ncclComm*> communicators_;
};

}  // namespace lb::cuda

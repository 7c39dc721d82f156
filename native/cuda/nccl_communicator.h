#pragma once

#include <vector>

#include "cuda/nccl_api.h"
#include "cuda/runtime.h"

namespace lb::cuda {

// Tensor parallelism over GPUs: rank r is device r. Each rank calls the collectives from its own thread, in place.
class NcclCommunicator final : public Communicator {
 public:
  explicit NcclCommunicator(int ranks);
  ~NcclCommunicator() override;

  void all_reduce(int rank, void* values, size_t count, int format, const Stream& stream);
  // Rank r gives the `count` values from r * count on.
  void all_gather(int rank, float* values, size_t count, const Stream& stream);
  void broadcast(int rank, int* values, size_t count, const Stream& stream);
  // Also ends any of the rank's collectives that still wait for a peer.
  void abort(int rank) noexcept;

 private:
  // Runs `enqueue`, which starts a collective, on all ranks at once. A collective spins on its GPU until every rank has
  // started it, and in one process a call that waits for that GPU (loading a kernel, allocating, launching into a full
  // queue) can hold up the ranks that have not. So while any rank is starting one, no rank may do anything else.
  template <class Enqueue>
  void together(Enqueue&& enqueue) {
    barrier();
    enqueue();
    barrier();
  }

  std::vector<ncclComm*> communicators_;
};

}  // namespace lb::cuda

#pragma once

#include <vector>

#include "graph/communicator.h"

namespace lb::cpu {

// Ranks that are groups of threads, and so can read one another's memory.
class ThreadCommunicator final : public Communicator {
 public:
  explicit ThreadCommunicator(int ranks) : Communicator(ranks), offers_(size_t(ranks)) {}

  // Every rank calls this with a value, and `use` can then read each rank's. `use` must not throw.
  template <class Offer, class Use>
  void exchange(int rank, const Offer& offer, Use&& use) {
    offers_[size_t(rank)] = &offer;
    barrier();
    use([&](int other) -> const Offer& { return *static_cast<const Offer*>(offers_[size_t(other)]); });
    barrier();
  }

 private:
  std::vector<const void*> offers_;
};

}  // namespace lb::cpu

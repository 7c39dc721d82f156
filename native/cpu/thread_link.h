#pragma once

#include <chrono>
#include <thread>
#include <vector>

#include "model/link.h"

namespace lb::cpu {

// Ranks that are groups of threads, and so can read one another's memory.
class ThreadLink final : public Link {
 public:
  explicit ThreadLink(int ranks) : offers_(size_t(ranks)) {}

  // Every rank calls this, and `use` then sees what each has offered. It must not throw.
  template <class Offer, class Use>
  void meet(int rank, const Offer& offer, Use&& use) {
    offers_[size_t(rank)] = &offer;
    wait_for_all();
    use([&](int other) -> const Offer& { return *static_cast<const Offer*>(offers_[size_t(other)]); });
    wait_for_all();
  }

 private:
  // Ranks do equal work, so a wait is short unless they outnumber the cores.
  void wait_for_all() {
    constexpr int kYieldsBeforeSleep = 2000;
    const uint64_t ranks = offers_.size(), all_arrived = (arrivals_.fetch_add(1) / ranks + 1) * ranks;
    for (int turns = 0; arrivals_.load() < all_arrived; turns += turns < kYieldsBeforeSleep) {
      throw_if_failed();
      turns < kYieldsBeforeSleep ? std::this_thread::yield()
                                 : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

  std::vector<const void*> offers_;
  std::atomic<uint64_t> arrivals_{0};
};

}  // namespace lb::cpu

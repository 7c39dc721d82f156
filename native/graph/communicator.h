#pragma once

#include <atomic>
#include <chrono>
#include <stdexcept>
#include <thread>

namespace lb {

// Ends a rank that was waiting for one that failed.
struct PeerFailed : std::runtime_error {
  PeerFailed() : std::runtime_error("another rank failed") {}
};

// What an engine's ranks have in common. Each back end adds its own way of exchanging values.
class Communicator {
 public:
  explicit Communicator(int ranks) : ranks_(uint64_t(ranks)) {}
  virtual ~Communicator() = default;

  void report_failure() { failed_.store(true); }
  // Every wait for another rank calls this as it goes, so that none outlasts a failure.
  void throw_if_failed() const {
    if (failed_.load()) throw PeerFailed();
  }

 protected:
  // The ranks' threads meet here. They do equal work, so a wait is short unless they outnumber the cores.
  void barrier() {
    constexpr int kYieldsBeforeSleep = 2000;
    const uint64_t all_arrived = (arrivals_.fetch_add(1) / ranks_ + 1) * ranks_;
    for (int turns = 0; arrivals_.load() < all_arrived; turns += turns < kYieldsBeforeSleep) {
      throw_if_failed();
      turns < kYieldsBeforeSleep ? std::this_thread::yield()
                                 : std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }

 private:
  const uint64_t ranks_;
  std::atomic<uint64_t> arrivals_{0};
  std::atomic<bool> failed_{false};
};

}  // namespace lb

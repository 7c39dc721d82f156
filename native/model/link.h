#pragma once

#include <atomic>
#include <stdexcept>

namespace lb {

// Ends a rank that was waiting for one that failed.
struct PeerFailed : std::runtime_error {
  PeerFailed() : std::runtime_error("another rank failed") {}
};

// What an engine's ranks have in common. Each back end adds its own way of exchanging values.
class Link {
 public:
  virtual ~Link() = default;

  void report_failure() { failed_.store(true); }
  // Every wait for another rank calls this as it goes, so that none outlasts a failure.
  void throw_if_failed() const {
    if (failed_.load()) throw PeerFailed();
  }

 private:
  std::atomic<bool> failed_{false};
};

}  // namespace lb

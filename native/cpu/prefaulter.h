#pragma once

#include "cpu/pages.h"

namespace lb::cpu {

// Faults in pages before they are needed, on a thread of its own and only while the engine is idle. In a VM, first
// touches can otherwise take a tenth of a prefill. It changes no byte, so a step may begin at any time.
class IdlePrefaulter {
 public:
  // The pages must outlive this.
  explicit IdlePrefaulter(const Pages& pages);
  ~IdlePrefaulter();

  void begin_step();
  // Asks for the bytes from `first`, a multiple of kHugePage, to `end`.
  void end_step(size_t first, size_t end);

 private:
  void work();

  const Pages& pages_;
  std::mutex mutex_;
  std::condition_variable wake_;
  size_t next_ = 0, end_ = 0;
  uint64_t steps_begun_ = 0, steps_ended_ = 0;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace lb::cpu

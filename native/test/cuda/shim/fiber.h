#pragma once

#include <cstddef>

#if !defined(__x86_64__) || !defined(__ELF__)
#include <ucontext.h>
#define LB_SHIM_UCONTEXT
#endif

namespace shim {

// A stack that can be left and resumed. One that was never started stands for the calling thread's own.
class Fiber {
 public:
  // `entry` never returns.
  void start(void (*entry)());
  // Leaves this fiber, which must be the one running.
  void switch_to(Fiber& next);

 private:
  static void begin();
  void arrive();

#ifdef LB_SHIM_UCONTEXT
  ucontext_t context_;
#else
  void* stack_pointer_ = nullptr;
#endif
  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  size_t stack_size_ = 0;
  [[maybe_unused]] void* fake_stack_ = nullptr;
};

}  // namespace shim

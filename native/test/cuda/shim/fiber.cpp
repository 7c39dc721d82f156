#include "fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

#ifdef LB_SHIM_ASAN
#include <sanitizer/common_interface_defs.h>
#endif

#ifndef LB_SHIM_UCONTEXT
// swapcontext makes a system call for the signal mask, which would cost more than the kernels themselves.
extern "C" void lb_shim_switch_stacks(void** from, void* to);
asm(R"(
  .pushsection .text
  .globl lb_shim_switch_stacks
  .hidden lb_shim_switch_stacks
  .type lb_shim_switch_stacks, @function
lb_shim_switch_stacks:
  .irp saved, rbp, rbx, r12, r13, r14, r15
  push %\saved
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp saved, r15, r14, r13, r12, rbx, rbp
  pop %\saved
  .endr
  ret
  .popsection
)");
#endif

namespace shim {
namespace {

constexpr size_t kStackBytes = 256 << 10;

Fiber *leaving, *entering;

}  // namespace

void Fiber::start(void (*entry)()) {
  void* mapped = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  require(mapped != MAP_FAILED, "there is no memory for a thread's stack", cudaErrorLaunchFailure);
  mprotect(mapped, size_t(getpagesize()), PROT_NONE);
  entry_ = entry;
  stack_ = mapped;
  // Tops at equal offsets in their pages would all compete for the same few lines of the cache.
  static size_t started = 0;
  stack_size_ = kStackBytes - started++ * 832 % 65536;
#ifdef LB_SHIM_UCONTEXT
  getcontext(&context_);
  context_.uc_stack.ss_sp = mapped;
  context_.uc_stack.ss_size = stack_size_;
  makecontext(&context_, begin, 0);
#else
  // Six saved registers, where to return to, and a null return address for `begin`.
  void** frame = reinterpret_cast<void**>(static_cast<char*>(mapped) + stack_size_) - 8;
  frame[6] = reinterpret_cast<void*>(begin);
  stack_pointer_ = frame;
#endif
}

void Fiber::switch_to(Fiber& next) {
  leaving = this;
  entering = &next;
#ifdef LB_SHIM_ASAN
  __sanitizer_start_switch_fiber(&fake_stack_, next.stack_, next.stack_size_);
#endif
#ifdef LB_SHIM_UCONTEXT
  swapcontext(&context_, &next.context_);
#else
  lb_shim_switch_stacks(&stack_pointer_, next.stack_pointer_);
#endif
  arrive();
}

void Fiber::begin() {
  entering->arrive();
  entering->entry_();
}

void Fiber::arrive() {
#ifdef LB_SHIM_ASAN
  __sanitizer_finish_switch_fiber(fake_stack_, &leaving->stack_, &leaving->stack_size_);
#endif
}

}  // namespace shim

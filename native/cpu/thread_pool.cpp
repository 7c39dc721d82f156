#include "cpu/thread_pool.h"

namespace lb::cpu {
namespace {

// A wait that outlasts the first count gives way to other threads on the core; a helper's that outlasts the second
// sleeps.
constexpr int kSpinsBeforeYield = 1000, kSpinsBeforeSleep = 3000;

void relax(int spins) {
  if (spins >= kSpinsBeforeYield) return std::this_thread::yield();
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// Takes the next few cache lines of each stream. False if none were left.
bool prefetch_some(Streams& streams) {
  constexpr size_t kLine = 64, kBytes = 4 * kLine;
  if (streams.bytes_each < kBytes) return false;
  for (int stream = 0; stream < streams.count; ++stream) {
    for (size_t at = 0; at < kBytes; at += kLine) __builtin_prefetch(streams.first + stream * streams.apart + at, 0, 2);
  }
  streams.first += kBytes;
  streams.bytes_each -= kBytes;
  return true;
}

}  // namespace

ThreadPool::ThreadPool(int threads) : size_(threads), shares_(new Share[threads]) {
  try {
    for (int thread = 1; thread < threads; ++thread) helpers_.emplace_back(&ThreadPool::help, this, thread);
  } catch (...) {
    stop();  // destroying a running thread would abort the process
    throw;
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
  {
    const std::lock_guard lock(mutex_);
    stopping_.store(true);
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::dispatch(int tasks, const void* body, Call call) {
  if (tasks <= 1 || size_ == 1) {
    for (int task = 0; task < tasks; ++task) call(body, task, 0);
    return;
  }
  for (int thread = 0; thread < size_; ++thread) {
    shares_[thread].next.store(first_task(thread, tasks), std::memory_order_relaxed);
    shares_[thread].end = first_task(thread + 1, tasks);
  }
  body_ = body;
  call_ = call;
  if (resting_.load()) resting_.store(false);
  state_.fetch_add(kRun | kOpen);
  if (sleepers_.load() > 0) {
    // Taking the lock orders this after a helper that has looked at the state and is about to wait.
    const std::lock_guard lock(mutex_);
    wake_.notify_all();
  }

  take_tasks(0);
  state_.fetch_and(~kOpen);
  while ((state_.load() & kHelpers) && prefetch_some(shares_[0].upcoming)) {
  }
  for (int spins = 0; state_.load() & kHelpers; spins += spins < kSpinsBeforeYield) relax(spins);
}

void ThreadPool::take_tasks(int thread) {
  for (int offset = 0; offset < size_; ++offset) {
    Share& share = shares_[(thread + offset) % size_];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int task = share.next.fetch_add(1, std::memory_order_relaxed);
      if (task < share.end) call_(body_, task, thread);
    }
  }
}

void ThreadPool::help(int thread) {
  for (uint64_t run = 0; !stopping_.load();) {
    await_run_after(run, thread);
    uint64_t state = state_.load();
    while ((state & kOpen) && !state_.compare_exchange_weak(state, state + 1)) {
    }
    run = state / kRun;
    if (state & kOpen) {
      take_tasks(thread);
      state_.fetch_sub(1);
    }
  }
}

void ThreadPool::await_run_after(uint64_t run, int thread) {
  const auto called = [&] { return state_.load() / kRun != run || stopping_.load(); };
  while (!called() && prefetch_some(shares_[thread].upcoming)) {
  }
  for (int spins = 0; spins < kSpinsBeforeSleep && !resting_.load(); ++spins) {
    if (called()) return;
    relax(spins);
  }
  std::unique_lock lock(mutex_);
  ++sleepers_;
  wake_.wait(lock, called);
  --sleepers_;
}

}  // namespace lb::cpu

#pragma once

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace lb::cpu {

// Memory that a thread will soon read: `count` streams, `apart` bytes from one to the next.
struct Streams {
  const char* first = nullptr;
  size_t apart = 0, bytes_each = 0;
  int count = 0;
};

// Standing threads that help the caller through a list of tasks. Each starts on a contiguous share, which keeps its
// reads in one stream, then takes what is left of the others'. The caller never waits for a thread that has not
// joined in, so a core lost to another process costs that core's work and no more.
class ThreadPool {
 public:
  explicit ThreadPool(int threads);
  ~ThreadPool();

  int size() const { return size_; }

  // Where a thread's share of a run begins.
  int first_task(int thread, int tasks) const { return int(int64_t{tasks} * thread / size_); }

  // Calls body(task, thread) once for each task. `body` must not throw.
  template <class Body>
  void run(int tasks, const Body& body) {
    dispatch(tasks, &body,
             [](const void* erased, int task, int thread) { (*static_cast<const Body*>(erased))(task, thread); });
  }

  // Helpers spin between runs. This lets them sleep at once, until the next run.
  void rest() { resting_.store(true); }

  // From within a task. The thread then prefetches these whenever it waits, so that memory stays busy.
  void prefetch_while_waiting(int thread, const Streams& streams) { shares_[thread].upcoming = streams; }

 private:
  using Call = void (*)(const void* body, int task, int thread);

  struct alignas(128) Share {
    std::atomic<int> next{0};
    int end = 0;
    alignas(128) Streams upcoming;
  };

  // `state_` is a run's number, whether helpers may still join it, and how many are in it.
  static constexpr uint64_t kHelpers = 0xffff, kOpen = 0x10000, kRun = 0x20000;

  void dispatch(int tasks, const void* body, Call call);
  void take_tasks(int thread);
  void help(int thread);
  void await_run_after(uint64_t run, int thread);
  void stop();

  const int size_;
  std::unique_ptr<Share[]> shares_;
  std::vector<std::thread> helpers_;
  std::mutex mutex_;
  std::condition_variable wake_;
  std::atomic<int> sleepers_{0};
  std::atomic<bool> resting_{true}, stopping_{false};
  alignas(128) std::atomic<uint64_t> state_{0};
  const void* body_ = nullptr;
  Call call_ = nullptr;
};

// A row is too little work to hand to another core, so they go a few at a time.
template <int RowsPerTask = 4, class Body>
void for_each_row(ThreadPool& pool, int rows, const Body& body) {
  pool.run((rows + RowsPerTask - 1) / RowsPerTask, [&](int task, int) {
    for (int row = task * RowsPerTask; row < std::min(rows, (task + 1) * RowsPerTask); ++row) body(row);
  });
}

}  // namespace lb::cpu

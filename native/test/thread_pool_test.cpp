#include "cpu/thread_pool.h"

#include <algorithm>

#include "test/support.h"

using namespace lb::cpu;
using namespace lb::test;

TEST(every_task_runs_once_however_runs_and_rests_alternate) {
  Random random(10);
  for (int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int round = 0; round < 3000; ++round) {
      // Plain integers, so that ThreadSanitizer checks the ordering that the pool promises.
      std::vector<int> runs(size_t(random.below(12))), by_thread(size_t(threads), 0);
      pool.run(int(runs.size()), [&](int task, int thread) {
        ++runs[task];
        ++by_thread[thread];
      });
      CHECK(std::count(runs.begin(), runs.end(), 1) == int(runs.size()));
      if (random.below(10) == 0) pool.rest();
    }
  }
}

TEST(sleeping_helpers_wake_and_join_in) {
  ThreadPool pool(3);
  for (int round = 0; round < 50; ++round) {
    pool.rest();
    std::atomic<int> arrived{0};
    std::vector<int> tasks_of(3);
    pool.run(3, [&](int, int thread) {
      ++tasks_of[thread];
      for (++arrived; arrived < 3;) std::this_thread::yield();
    });
    CHECK(tasks_of == std::vector<int>{1, 1, 1});
  }
}

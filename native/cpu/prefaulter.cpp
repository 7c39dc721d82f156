#include "cpu/prefaulter.h"

#include <chrono>

namespace lb::cpu {

// Far longer than the gap between two steps of a busy engine.
constexpr std::chrono::milliseconds kIdleAfter{20};

IdlePrefaulter::IdlePrefaulter(const Pages& pages) : pages_(pages), thread_(&IdlePrefaulter::work, this) {}

IdlePrefaulter::~IdlePrefaulter() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  wake_.notify_one();
  thread_.join();
}

void IdlePrefaulter::begin_step() {
  const std::lock_guard lock(mutex_);
  ++steps_begun_;
}

void IdlePrefaulter::end_step(size_t first, size_t end) {
  const std::lock_guard lock(mutex_);
  const bool was_done = next_ >= end_;
  steps_ended_ = steps_begun_;
  next_ = std::max(next_, first);
  end_ = std::min(end, pages_.size());
  if (was_done && next_ < end_) wake_.notify_one();
}

void IdlePrefaulter::work() {
  std::unique_lock lock(mutex_);
  while (!stopping_) {
    wake_.wait(lock, [&] { return stopping_ || next_ < end_; });
    const uint64_t ended = steps_ended_;
    wake_.wait_for(lock, kIdleAfter, [&] { return stopping_; });
    while (!stopping_ && steps_begun_ == ended && next_ < end_) {
      const size_t page = next_;
      next_ += kHugePage;
      lock.unlock();
      pages_.populate(page, pages_.size());
      lock.lock();
    }
  }
}

}  // namespace lb::cpu

#include "graph/ranks.h"

#include <string>

namespace lb {
namespace {

// The exception in flight, of the same kind, with the rank's number if it is that rank's own fault.
std::exception_ptr blamed_on(int rank) {
  const std::string prefix = "rank " + std::to_string(rank) + ": ";
  try {
    throw;
  } catch (const OutOfMemory& error) {
    return std::make_exception_ptr(OutOfMemory(prefix + error.what()));
  } catch (const std::runtime_error& error) {
    return std::make_exception_ptr(std::runtime_error(prefix + error.what()));
  } catch (...) {
    return std::current_exception();
  }
}

}  // namespace

Ranks::Ranks(const Config& whole) : ranks_(size_t(whole.ranks)) {
  if (whole.ranks == 1) {
    ranks_[0] = std::make_unique<Rank>(whole);
    return;
  }
  communicator_ = make_communicator(whole.ranks);
  try {
    for (int index = 0; index < whole.ranks; ++index) threads_.emplace_back(&Ranks::serve, this, index);
    on_threads([&](int index) { ranks_[index] = std::make_unique<Rank>(whole.of_rank(index, *communicator_)); });
  } catch (...) {
    stop();
    throw;
  }
}

Ranks::~Ranks() { stop(); }

void Ranks::stop() {
  {
    const std::lock_guard lock(mutex_);
    job_ = nullptr;
    ++posts_;
  }
  posted_.notify_all();
  for (std::thread& thread : threads_) thread.join();
}

void Ranks::each(const std::function<void(Rank&)>& job) {
  if (threads_.empty()) return job(*ranks_[0]);
  on_threads([&](int index) { job(*ranks_[index]); });
}

void Ranks::on_threads(const std::function<void(int)>& job) {
  std::unique_lock lock(mutex_);
  if (!failure_) {
    job_ = &job;
    busy_ = threads_.size();
    ++posts_;
    posted_.notify_all();
    done_.wait(lock, [&] { return busy_ == 0; });
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Ranks::serve(int index) {
  std::unique_lock lock(mutex_);
  for (uint64_t seen = 0;;) {
    posted_.wait(lock, [&] { return posts_ != seen; });
    seen = posts_;
    const auto* job = job_;
    lock.unlock();
    if (!job) return ranks_[index].reset();
    try {
      (*job)(index);
      lock.lock();
    } catch (...) {
      lock.lock();
      if (!failure_) failure_ = blamed_on(index);
      communicator_->report_failure();
    }
    if (--busy_ == 0) done_.notify_one();
  }
}

}  // namespace lb

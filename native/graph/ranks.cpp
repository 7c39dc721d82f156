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

// A step is checked once, against the first rank.
bool take_the_same_steps(const Rank& a, const Rank& b) {
  const auto &groups = a.config.cache_groups, &others = b.config.cache_groups;
  return a.config.vocab_size == b.config.vocab_size && a.model.decoder_inputs() == b.model.decoder_inputs() &&
         a.config.state.layer_count == b.config.state.layer_count &&
         a.config.max_piece_rows == b.config.max_piece_rows && a.model.encoder_inputs() == b.model.encoder_inputs() &&
         std::equal(groups.begin(), groups.end(), others.begin(), others.end(),
                    [](const CacheGroup& x, const CacheGroup& y) { return x.window == y.window; });
}

}  // namespace

Ranks::Ranks(const lb_settings& settings, const lb_model* models) {
  check_settings(settings);
  ranks_.resize(size_t(settings.ranks));
  const auto make_rank = [&](int index) {
    ranks_[index] = std::make_unique<Rank>(Config(settings, models[index], index, communicator_.get()), models[index]);
  };
  if (settings.ranks == 1) {
    make_rank(0);
    return;
  }
  communicator_ = make_communicator(settings.ranks);
  try {
    for (int index = 0; index < settings.ranks; ++index) threads_.emplace_back(&Ranks::serve, this, index);
    on_threads(make_rank);
    for (const auto& rank : ranks_) require(take_the_same_steps(first(), *rank), "the ranks' models do not match");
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

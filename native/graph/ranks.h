#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>

#include "graph/model.h"

namespace lb {

struct Rank {
  Rank(Config own, const lb_model& shard)
      : config(std::move(own)), backend(make_backend(config)), model(shard, config, *backend) {}
  ~Rank() { backend->finish(); }

  Config config;
  const std::unique_ptr<Backend> backend;
  Model model;
};

// An engine's ranks. A lone one runs on the caller's thread. Otherwise each is made, used and destroyed on a thread of
// its own, since they wait for one another in the middle of a step.
class Ranks {
 public:
  // `models` has one entry for each rank.
  Ranks(const lb_settings& settings, const lb_model* models);
  ~Ranks();

  // A step that the first rank can run, every rank can.
  const Rank& first() const { return *ranks_[0]; }
  // Runs `job` on all at once, and throws the first failure. With several ranks, every later call throws it too.
  void each(const std::function<void(Rank&)>& job);

 private:
  void on_threads(const std::function<void(int)>& job);
  void serve(int index);
  void stop();

  std::unique_ptr<Communicator> communicator_;
  std::vector<std::unique_ptr<Rank>> ranks_;
  std::vector<std::thread> threads_;
  std::mutex mutex_;
  std::condition_variable posted_, done_;
  const std::function<void(int)>* job_ = nullptr;  // posting none ends the threads
  uint64_t posts_ = 0;
  size_t busy_ = 0;
  std::exception_ptr failure_;
};

}  // namespace lb

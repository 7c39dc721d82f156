// Collectives among the shim's devices. Each holds up its stream until all ranks have reached theirs.
#include <algorithm>
#include <cstring>
#include <deque>
#include <memory>

#include "cuda/nccl_api.h"
#include "memory.h"
#include "partial_collective.h"
#include "streams.h"

using namespace shim;
using lb::cuda::NcclApi;

namespace {

enum class Kind { kAllReduce, kAllGather, kBroadcast };

struct Call {
  size_t bytes() const { return count * (type == NcclApi::kFloat16 || type == NcclApi::kBfloat16 ? 2 : 4); }

  Kind kind;
  const void* from;
  void* to;
  size_t count;
  NcclApi::Type type;
  int root;
};

struct Group {
  explicit Group(int ranks) : started(size_t(ranks)), arrived(size_t(ranks)), left(size_t(ranks)) {}

  std::vector<long> started;              // by each rank's thread
  std::vector<std::deque<Call>> arrived;  // on each rank's stream
  std::vector<bool> left;
};

thread_local std::weak_ptr<Group> own_group;

template <class T, class Narrow>
void add_to(char* sums, const void* values, size_t count, Narrow narrow) {
  T* to = reinterpret_cast<T*>(sums);
  for (size_t at = 0; at < count; ++at)
    to[at] = narrow(lb::widen(to[at]) + lb::widen(static_cast<const T*>(values)[at]));
}

void complete(Group& group) {
  const Call first = group.arrived[0].front();
  std::vector<char> result;
  for (size_t rank = 0; rank < group.arrived.size(); ++rank) {
    const Call& own = group.arrived[rank].front();
    require(own.kind == first.kind && own.count == first.count && own.type == first.type && own.root == first.root,
            "the ranks' collectives differ");
    const char* from = static_cast<const char*>(own.from);
    if (first.kind == Kind::kAllGather || int(rank) == first.root) {
      result.insert(result.end(), from, from + own.bytes());
    } else if (first.kind == Kind::kAllReduce) {
      if (own.type == NcclApi::kFloat16) add_to<lb::F16>(result.data(), from, own.count, lb::narrow);
      if (own.type == NcclApi::kBfloat16) add_to<lb::BF16>(result.data(), from, own.count, lb::narrow_to_bf16);
      if (own.type == NcclApi::kFloat32) add_to<float>(result.data(), from, own.count, [](float sum) { return sum; });
    }
  }
  for (std::deque<Call>& calls : group.arrived) {
    std::copy(result.begin(), result.end(), static_cast<char*>(calls.front().to));
    calls.pop_front();
  }
}

}  // namespace

struct ncclComm {
  std::shared_ptr<Group> group;
  size_t rank;
};

namespace {

int start(Call given, ncclComm* communicator, cudaStream_t stream) {
  return call([&] {
    const ncclComm own = *communicator;
    require(int(own.rank) == current_device(), "a communicator was used on another device");
    own_group = own.group;
    ++own.group->started[own.rank];
    enqueue(stream, [own, given] {
      Group& group = *own.group;
      if (group.left[own.rank] || given.count == 0) return;
      require_reachable(given.from, given.bytes(), "a collective's source");
      require_reachable(given.to, given.bytes() * (given.kind == Kind::kAllGather ? group.left.size() : 1),
                        "a collective's target");
      group.arrived[own.rank].push_back(given);
      if (std::none_of(group.arrived.begin(), group.arrived.end(), [](auto& calls) { return calls.empty(); }))
        complete(group);
    });
    enqueue_gate(stream, [own] { return own.group->arrived[own.rank].empty(); });
  });
}

const NcclApi kApi{
    [](ncclComm** communicators, int count, const int* devices) -> int {
      const auto group = std::make_shared<Group>(count);
      for (int rank = 0; rank < count; ++rank) {
        if (devices[rank] != rank || rank >= device_count()) return cudaErrorInvalidValue;
      }
      for (int rank = 0; rank < count; ++rank) communicators[rank] = new ncclComm{group, size_t(rank)};
      return 0;
    },
    [](ncclComm* communicator) -> int {
      const std::unique_ptr<ncclComm> own(communicator);
      return release([&] {
        own->group->left[own->rank] = true;
        own->group->arrived[own->rank].clear();
      });
    },
    [](const void* from, void* to, size_t count, NcclApi::Type type, NcclApi::Reduction, ncclComm* own,
       cudaStream_t stream) {
      return start({Kind::kAllReduce, from, to, count, type, 0}, own, stream);
    },
    [](const void* from, void* to, size_t count, NcclApi::Type type, ncclComm* own, cudaStream_t stream) {
      return start({Kind::kAllGather, from, to, count, type, 0}, own, stream);
    },
    [](const void* from, void* to, size_t count, NcclApi::Type type, int root, ncclComm* own, cudaStream_t stream) {
      return start({Kind::kBroadcast, from, to, count, type, root}, own, stream);
    },
    [](int status) { return cudaGetErrorString(cudaError_t(status)); }};

}  // namespace

void shim::require_no_partial_collective(const char* action) {
  const auto group = own_group.lock();
  if (!group || std::equal(group->started.begin() + 1, group->started.end(), group->started.begin())) return;
  fail(cudaErrorLaunchFailure, "%s could deadlock, since only some ranks have started a collective", action);
}

const NcclApi& lb::cuda::nccl() { return kApi; }

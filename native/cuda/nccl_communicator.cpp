#include "cuda/nccl_communicator.h"

#include <numeric>
#include <string>
#include <utility>

#include "llmbench.h"

namespace lb::cuda {
namespace {

void check_nccl(int status, const char* doing) {
  if (status == 0) return;
  throw std::runtime_error(std::string("NCCL failed while ") + doing + ": " + nccl().error_string(status));
}

}  // namespace

NcclCommunicator::NcclCommunicator(int ranks) : Communicator(ranks), communicators_(size_t(ranks)) {
  std::vector<int> devices(size_t(ranks), 0);
  std::iota(devices.begin(), devices.end(), 0);
  check_nccl(nccl().init_all(communicators_.data(), ranks, devices.data()), "creating its communicators");
}

NcclCommunicator::~NcclCommunicator() {
  for (size_t rank = 0; rank < communicators_.size(); ++rank) abort(int(rank));
}

void NcclCommunicator::all_reduce(int rank, void* values, size_t count, int format, const Stream& stream) {
  const auto type = format == LB_F32 ? NcclApi::kFloat32 : format == LB_F16 ? NcclApi::kFloat16 : NcclApi::kBfloat16;
  together([&] {
    check_nccl(nccl().all_reduce(values, values, count, type, NcclApi::kSum, communicators_[rank], stream),
               "running an all-reduce");
  });
}

void NcclCommunicator::all_gather(int rank, float* values, size_t count, const Stream& stream) {
  together([&] {
    check_nccl(nccl().all_gather(values + rank * count, values, count, NcclApi::kFloat32, communicators_[rank], stream),
               "running an all-gather");
  });
}

void NcclCommunicator::broadcast(int rank, int* values, size_t count, const Stream& stream) {
  together([&] {
    check_nccl(nccl().broadcast(values, values, count, NcclApi::kInt32, 0, communicators_[rank], stream),
               "running a broadcast");
  });
}

void NcclCommunicator::abort(int rank) noexcept {
  if (communicators_[rank]) nccl().abort(std::exchange(communicators_[rank], nullptr));
}

}  // namespace lb::cuda

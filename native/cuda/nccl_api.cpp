#include "cuda/nccl_api.h"

#include <dlfcn.h>

#include <cstdlib>
#include <stdexcept>
#include <string>

namespace lb::cuda {
namespace {

NcclApi load() {
  // From 2.22 on, NCCL would allocate each algorithm's buffers at its first use, when the cache has taken the memory.
  setenv("NCCL_RUNTIME_CONNECT", "0", /* overwrite */ false);
  const auto found = [](void* address) {
    if (address) return address;
    throw std::invalid_argument(
        std::string("several GPUs need NCCL 2.10 or later, which did not load (") + dlerror() +
        "). Install libnccl2 with apt or nccl with conda, or add its folder to LD_LIBRARY_PATH");
  };
  void* library = found(dlopen("libnccl.so.2", RTLD_NOW));
  const auto bind = [&](auto*& call, const char* name) {
    call = reinterpret_cast<std::remove_reference_t<decltype(call)>>(found(dlsym(library, name)));
  };
  NcclApi api{};
  bind(api.init_all, "ncclCommInitAll");
  bind(api.abort, "ncclCommAbort");
  bind(api.all_reduce, "ncclAllReduce");
  bind(api.all_gather, "ncclAllGather");
  bind(api.broadcast, "ncclBroadcast");
  bind(api.error_string, "ncclGetErrorString");
  return api;
}

}  // namespace

const NcclApi& nccl() {
  static const NcclApi api = load();
  return api;
}

}  // namespace lb::cuda

// Compiles only if cuda/nccl_api.h says what NCCL's own header does.
#include <nccl.h>

#include <type_traits>

#include "cuda/nccl_api.h"

using lb::cuda::NcclApi;

template <class T>
struct Ours {
  using Type = T;
};
template <>
struct Ours<ncclResult_t> : Ours<int> {};
template <>
struct Ours<ncclDataType_t> : Ours<NcclApi::Type> {};
template <>
struct Ours<ncclRedOp_t> : Ours<NcclApi::Reduction> {};

template <class Member, class Result, class... Parameters>
constexpr bool same(Member NcclApi::*, Result (*)(Parameters...)) {
  return std::is_same_v<Member, typename Ours<Result>::Type (*)(typename Ours<Parameters>::Type...)>;
}

static_assert(same(&NcclApi::init_all, ncclCommInitAll) && same(&NcclApi::abort, ncclCommAbort));
static_assert(same(&NcclApi::all_reduce, ncclAllReduce) && same(&NcclApi::all_gather, ncclAllGather));
static_assert(same(&NcclApi::broadcast, ncclBroadcast) && same(&NcclApi::error_string, ncclGetErrorString));
static_assert(NcclApi::kInt32 == int{ncclInt32} && NcclApi::kFloat16 == int{ncclFloat16});
static_assert(NcclApi::kFloat32 == int{ncclFloat32} && NcclApi::kBfloat16 == int{ncclBfloat16});
static_assert(NcclApi::kSum == int{ncclSum} && ncclSuccess == 0);

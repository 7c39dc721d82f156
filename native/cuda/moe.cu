#include <climits>

#include "cuda/candidate.cuh"
#include "cuda/moe.h"

namespace lb::cuda {
namespace {

constexpr int kThreads = 256;

// One warp per row. Lane i keeps the row's ith best expert.
__global__ void __launch_bounds__(kWarpSize) top_k_softmax_kernel(RoutingArguments in) {
  const float* logits = in.logits + size_t(blockIdx.x) * in.stride;
  const int lane = lane_index();
  Candidate previous{INFINITY, -1};
  int own = 0;
  for (int place = 0; place < in.top_k; ++place) {
    Candidate best{-INFINITY, INT_MAX};
    for (int expert = lane; expert < in.expert_count; expert += kWarpSize) {
      const Candidate candidate{fmaxf(logits[expert], -INFINITY), expert};  // a NaN ranks last
      if (previous.beats(candidate) && candidate.beats(best)) best = candidate;
    }
    best = best_of_warp(best);
    if (lane == place) own = best.index;
    previous = best;
  }

  const float max_logit = __shfl_sync(kAllLanes, logits[own], 0),
              weight = lane < in.top_k ? __expf(logits[own] - max_logit) : 0;
  float total = in.renormalize ? weight : 0;
  for (int expert = lane; !in.renormalize && expert < in.expert_count; expert += kWarpSize)
    total += __expf(logits[expert] - max_logit);
  total = lane_sum(total);
  if (lane >= in.top_k) return;
  in.experts[blockIdx.x * in.top_k + lane] = own;
  in.weights[blockIdx.x * in.top_k + lane] = weight / total;
}

// A counting sort in one block. The order within an expert varies, and changes no result.
__global__ void __launch_bounds__(kThreads) sort_by_expert_kernel(RoutingArguments in) {
  int* counts = reinterpret_cast<int*>(shared_memory());
  int* next = counts + in.expert_count;
  const int choices = in.rows * in.top_k;
  for (int expert = threadIdx.x; expert < in.expert_count; expert += kThreads) counts[expert] = 0;
  for (int tile = threadIdx.x; tile < in.tile_count; tile += kThreads) in.tiles[tile] = {};
  __syncthreads();
  for (int choice = threadIdx.x; choice < choices; choice += kThreads) atomicAdd(&counts[in.experts[choice]], 1);
  __syncthreads();
  for (int expert = threadIdx.x; expert < in.expert_count; expert += kThreads) {
    int first = 0, padded = 0;
    for (int earlier = 0; earlier < expert; ++earlier) {
      first += counts[earlier];
      padded += (counts[earlier] + in.tile_rows - 1) & -in.tile_rows;
    }
    next[expert] = first;
    for (int done = 0; done < counts[expert]; done += in.tile_rows) {
      in.tiles[(padded + done) / in.tile_rows] = {expert, first + done, min(in.tile_rows, counts[expert] - done)};
    }
  }
  __syncthreads();
  for (int choice = threadIdx.x; choice < choices; choice += kThreads)
    in.sorted_choices[atomicAdd(&next[in.experts[choice]], 1)] = choice;
}

template <class T>
__global__ void __launch_bounds__(kThreads) moe_sum_kernel(MoeSumArguments in) {
  const int at = (blockIdx.y * blockDim.x + threadIdx.x) * 8;
  if (at >= in.width) return;
  float sums[8] = {}, values[8];
  for (size_t choice = size_t(blockIdx.x) * in.top_k, end = choice + in.top_k; choice < end; ++choice) {
    load(values, static_cast<const T*>(in.outputs) + choice * in.width + at);
    for (int index = 0; index < 8; ++index) sums[index] += in.weights[choice] * values[index];
  }
  store(static_cast<T*>(in.out) + size_t(blockIdx.x) * in.width + at, sums);
}

}  // namespace

void route(const RoutingArguments& arguments, cudaStream_t stream) {
  launch(top_k_softmax_kernel, {dim3(arguments.rows), kWarpSize}, stream, arguments);
  launch(sort_by_expert_kernel, {dim3(1), kThreads, 2 * arguments.expert_count * int(sizeof(int))}, stream, arguments);
}

void moe_sum(int format, const MoeSumArguments& arguments, cudaStream_t stream) {
  const int packs = arguments.width / 8, threads = std::min(threads_for(packs), kThreads);
  with_half_type(format, [&](auto type) {
    launch(moe_sum_kernel<decltype(type)>, {dim3(arguments.rows, ceil_div(packs, threads)), threads}, stream,
           arguments);
  });
}

}  // namespace lb::cuda

#include "cuda/kernel.cuh"
#include "cuda/transfers.h"

namespace lb::cuda {
namespace {

constexpr int kThreads = 256;

template <class Use>
void with_any_type(int format, Use&& use) {
  if (format == LB_F32) return use(float{});
  with_half_type(format, use);
}

// One block per row.
template <class To, class From>
__global__ void convert_kernel(ConvertArguments in) {
  const size_t row = blockIdx.x;
  for (size_t column = threadIdx.x; column < size_t(in.columns); column += blockDim.x) {
    const size_t at = row * in.columns + column;
    const From value = static_cast<const From*>(in.from)[in.transposed ? column * in.rows + row : at];
    static_cast<To*>(in.to)[at] = from_float<To>(to_float(value));
  }
}

__global__ void __launch_bounds__(kMaxWarps* kWarpSize) gather_kernel(GatherArguments in) {
  const size_t width = in.row_bytes / sizeof(uint16_t);
  const uint16_t* from = static_cast<const uint16_t*>(in.from) + in.samples.items[blockIdx.x].params.row * width;
  uint16_t* to = static_cast<uint16_t*>(in.to) + blockIdx.x * width;
  for (size_t at = threadIdx.x; at < width; at += blockDim.x) to[at] = from[at];
}

__global__ void reorder_kernel(ReorderArguments in) {
  const size_t row = size_t(blockIdx.x) * in.width;
  const int at = blockIdx.y * kThreads + threadIdx.x;
  if (at < in.width)
    static_cast<uint16_t*>(in.to)[row + at] = static_cast<const uint16_t*>(in.from)[row + in.order[at]];
}

__global__ void concat_logits_kernel(ConcatLogitsArguments in) {
  const size_t row = blockIdx.x;
  const int token = blockIdx.y * kThreads + threadIdx.x;
  if (token >= in.vocab_size) return;
  in.to[row * in.stride + token] =
      in.from[(size_t(token / in.shard_size) * in.rows + row) * in.shard_stride + token % in.shard_size];
}

// A thread has the same 16 bytes of every block, so each copy sees the result of those before it.
__global__ void block_copy_kernel(BlockCopyArguments in) {
  const size_t pieces = in.block_bytes / sizeof(uint4), piece = size_t(blockIdx.x) * kThreads + threadIdx.x;
  if (piece >= pieces) return;
  uint4* own = static_cast<uint4*>(in.cache) + piece;
  for (int index = 0; index < in.copies.count; ++index) {
    const lb_block_copy copy = in.copies.items[index];
    own[copy.to * pieces] = own[copy.from * pieces];
  }
}

}  // namespace

void convert(int to_format, int from_format, const ConvertArguments& arguments, cudaStream_t stream) {
  const Launch size{dim3(arguments.rows), std::min(threads_for(arguments.columns), kThreads)};
  with_any_type(to_format, [&](auto to) {
    using To = decltype(to);
    with_any_type(from_format, [&](auto from) { launch(convert_kernel<To, decltype(from)>, size, stream, arguments); });
  });
}

void gather_sampled_rows(const GatherArguments& arguments, cudaStream_t stream) {
  const int threads = threads_for(ceil_div(arguments.row_bytes, 16));
  launch(gather_kernel, {dim3(arguments.samples.count), threads}, stream, arguments);
}

void reorder_columns(const ReorderArguments& arguments, cudaStream_t stream) {
  launch(reorder_kernel, {dim3(arguments.rows, ceil_div(arguments.width, kThreads)), kThreads}, stream, arguments);
}

void concat_logits(const ConcatLogitsArguments& arguments, cudaStream_t stream) {
  launch(concat_logits_kernel, {dim3(arguments.rows, ceil_div(arguments.vocab_size, kThreads)), kThreads}, stream,
         arguments);
}

void copy_blocks(const BlockCopyArguments& arguments, cudaStream_t stream) {
  if (arguments.copies.count == 0) return;
  const dim3 blocks(unsigned(ceil_div(arguments.block_bytes / sizeof(uint4), kThreads)));
  launch(block_copy_kernel, {blocks, kThreads}, stream, arguments);
}

}  // namespace lb::cuda

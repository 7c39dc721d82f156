#include "cuda/kernel.cuh"
#include "cuda/rowwise.h"

namespace lb::cuda {
namespace {

template <class T>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) embed_kernel(EmbedArguments in) {
  DeviceRow& row = in.rows.items[blockIdx.x];
  const bool carried = row.carried_sample != LB_NONE;
  // A sequence that got no token is ended by the host, which ignores what follows.
  const int token = carried ? max(in.last_samples[row.carried_sample], 0) : row.token;
  if (carried && threadIdx.x == 0) row.token = token;

  const T* tokens = static_cast<const T*>(in.tokens);
  const T* positions = static_cast<const T*>(in.positions);
  const int own = token - in.first_token;
  const bool encoded = row.encoder_slot != LB_NONE;
  const bool held = row.embedding || encoded ? in.first_token == 0 : own >= 0 && own < in.token_count;
  const T* table = encoded ? static_cast<const T*>(in.encoded) : tokens;
  const size_t first = size_t(encoded ? row.encoder_slot : own) * in.width;
  for (int at = threadIdx.x; at < in.width; at += blockDim.x) {
    float value = !held ? 0 : row.embedding ? row.embedding[at] : to_float(table[first + at]);
    if (positions) value += to_float(positions[size_t(row.positions[0]) * in.width + at]);
    in.out[size_t(blockIdx.x) * in.width + at] = value * in.scale;
  }
}

template <class T>
__global__ void add_encoded_kernel(AddEncodedArguments in) {
  const int slot = in.rows.items[blockIdx.x].encoder_slot;
  if (slot == LB_NONE) return;
  const T* encoded = static_cast<const T*>(in.plane) + size_t(slot) * in.width;
  for (int at = threadIdx.x; at < in.width; at += blockDim.x)
    in.residual[size_t(blockIdx.x) * in.width + at] += to_float(encoded[at]);
}

// One block per row. Each thread reads back only what it wrote itself.
template <class T, class In, int Count>
__global__ void __launch_bounds__(kMaxWarps* kWarpSize) norm_kernel(NormArguments in) {
  float* scratch = reinterpret_cast<float*>(shared_memory());
  const size_t row = size_t(blockIdx.x) * in.width;
  const int first = threadIdx.x * Count, stride = blockDim.x * Count;
  In* input = static_cast<In*>(in.in) + row;
  // Where one pass covers the row, it stays in registers, and loading the weights overlaps the reduction.
  const bool one_pass = in.width <= stride;
  float values[Count] = {}, weights[Count] = {}, others[Count];
  if (first < in.width) load(weights, static_cast<const T*>(in.weight) + first);

  float sum = 0, squares = 0;
  for (int at = first; at < in.width; at += stride) {
    load(values, input + at);
    if (in.delta) {
      load(others, static_cast<const T*>(in.delta) + row + at);
      for (int index = 0; index < Count; ++index) values[index] += in.delta_scale * others[index];
      store(input + at, values);
    }
    for (float value : values) {
      sum += value;
      squares += value * value;
    }
  }

  float mean = 0;
  if (in.bias) {
    // A second pass, since E[x^2] - E[x]^2 would lose precision.
    mean = block_sum(sum, scratch) / float(in.width);
    squares = 0;
    for (int at = first; at < in.width; at += stride) {
      if (!one_pass) load(values, input + at);
      for (float value : values) squares += (value - mean) * (value - mean);
    }
  }

  const float scale = rsqrtf(block_sum(squares, scratch) / float(in.width) + in.epsilon);
  for (int at = first; at < in.width; at += stride) {
    if (!one_pass) {
      load(values, input + at);
      load(weights, static_cast<const T*>(in.weight) + at);
    }
    for (int index = 0; index < Count; ++index) values[index] = (values[index] - mean) * scale * weights[index];
    if (in.bias) {
      load(others, static_cast<const T*>(in.bias) + at);
      for (int index = 0; index < Count; ++index) values[index] += others[index];
    }
    if (in.gives_residual) {
      store(static_cast<float*>(in.out) + row + at, values);
    } else {
      store(static_cast<T*>(in.out) + row + at, values);
    }
  }
}

__device__ float activated(float x, int activation) {
  if (activation == LB_GELU_ERF) return 0.5f * x * (1 + erff(0.70710678f * x));
  // The others are x * sigmoid(y), since (1 + tanh(z)) / 2 is sigmoid(2z).
  const float y = activation == LB_SILU         ? x
                  : activation == LB_QUICK_GELU ? 1.702f * x
                                                : 1.5957691216f * (x + 0.044715f * x * x * x);
  return x / (1 + __expf(-y));
}

template <class T, int Count>
__global__ void activation_kernel(ActivationArguments in) {
  const int at = (blockIdx.y * blockDim.x + threadIdx.x) * Count;
  if (at >= in.width) return;
  const size_t row = size_t(blockIdx.x) * in.width;
  const T* source = static_cast<const T*>(in.in) + (in.gated ? 2 * row : row) + at;
  float values[Count], factors[Count];
  load(values, source);
  if (in.gated) load(factors, source + in.width);
  for (int index = 0; index < Count; ++index) {
    values[index] = activated(values[index], in.activation) * (in.gated ? factors[index] : 1);
  }
  store(static_cast<T*>(in.out) + row + at, values);
}

}  // namespace

void embed(int format, const EmbedArguments& arguments, cudaStream_t stream) {
  with_half_type(format, [&](auto type) {
    launch(embed_kernel<decltype(type)>, {dim3(arguments.rows.count), threads_for(ceil_div(arguments.width, 4))},
           stream, arguments);
  });
}

void add_encoded(int format, const AddEncodedArguments& arguments, cudaStream_t stream) {
  with_half_type(format, [&](auto type) {
    launch(add_encoded_kernel<decltype(type)>, {dim3(arguments.rows.count), threads_for(ceil_div(arguments.width, 4))},
           stream, arguments);
  });
}

void add_and_norm(int format, const NormArguments& arguments, cudaStream_t stream) {
  with_row_type(format, arguments.width, [&](auto type, auto count) {
    const Launch size{dim3(arguments.rows), threads_for(arguments.width / count()), kMaxWarps * sizeof(float)};
    using T = decltype(type);
    constexpr int kCount = decltype(count)::value;
    launch(arguments.is_residual ? norm_kernel<T, float, kCount> : norm_kernel<T, T, kCount>, size, stream, arguments);
  });
}

void activate(int format, const ActivationArguments& arguments, cudaStream_t stream) {
  with_row_type(format, arguments.width, [&](auto type, auto count) {
    const int packs = arguments.width / count(), threads = std::min(threads_for(packs), 256);
    launch(activation_kernel<decltype(type), decltype(count)::value>,
           {dim3(arguments.rows, ceil_div(packs, threads)), threads}, stream, arguments);
  });
}

}  // namespace lb::cuda

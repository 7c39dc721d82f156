// Norms and rotates queries and keys, and writes keys and values to the cache, in one pass over QKV.
#include "cuda/kernel.cuh"
#include "cuda/rowwise.h"
#include "graph/config.h"

namespace lb::cuda {
namespace {

constexpr int kThreads = 128;
constexpr int kPairs = 8;  // a thread's part of a head: dimensions i and i + half, for 8 values of i

// A power of two, so that a head's threads can sum by shuffles.
__host__ __device__ int lanes_per_head(int head_size) {
  int lanes = 1;
  while (lanes * 2 * kPairs < head_size) lanes *= 2;
  return lanes;
}

struct RopeScratch {
  float2 cos_sin[kMaxHeadSize / 2];
  float heads[kThreads * 2 * kPairs];  // for partial rotary
};

// The row's cosines and sines, which all its heads share. The angles are those of `rope_angle`.
__device__ void fill_cos_sin(float2* cos_sin, const DeviceRope& rope, const DeviceRow& row) {
  for (int pair = threadIdx.x; pair < rope.pair_count; pair += kThreads) {
    float frequency = (row.long_rope ? rope.long_frequencies : rope.frequencies)[pair];
    if (row.rope_theta_scale != 1) frequency *= float(pow(double(row.rope_theta_scale), -1.0 * pair / rope.pair_count));
    float sine, cosine;
    sincosf(float(row.positions[rope.axes[pair]]) * frequency, &sine, &cosine);
    cos_sin[pair] = {cosine * rope.scale, sine * rope.scale};
  }
}

// Rotates `values`, which are dimensions `first` on. Under partial rotary another thread may hold the other half of a
// pair, so that is read from `head`, an unrotated copy in shared memory.
__device__ void rotate_partial(float (&values)[kPairs], int first, const float* head, const float2* cos_sin,
                               int pairs) {
#pragma unroll
  for (int at = 0; at < kPairs; ++at) {
    const int dimension = first + at;
    if (dimension >= 2 * pairs) continue;
    const bool is_low = dimension < pairs;
    const float2 rotation = cos_sin[is_low ? dimension : dimension - pairs];
    values[at] = values[at] * rotation.x + (is_low ? -head[dimension + pairs] : head[dimension - pairs]) * rotation.y;
  }
}

template <class T>
__device__ void scale_by(float (&values)[kPairs], float scale, const T* weights) {
  float factors[kPairs];
  load(factors, weights);
  for (int at = 0; at < kPairs; ++at) values[at] *= scale * factors[at];
}

// Quantizes a head as CacheScale does, with the head spread over `lanes` lanes. The whole warp must construct it.
struct HeadQuantizer {
  __device__ HeadQuantizer(const float (&low)[kPairs], const float (&high)[kPairs], bool active, int lanes,
                           int code_bits)
      : bits(code_bits), top(float((1 << code_bits) - 1)) {
    float lowest = INFINITY, highest = -INFINITY, zero_if_finite = 0;
    for (int at = 0; active && at < kPairs; ++at) {
      lowest = fminf(lowest, fminf(low[at], high[at]));
      highest = fmaxf(highest, fmaxf(low[at], high[at]));
      zero_if_finite += 0 * low[at] + 0 * high[at];
    }
    for (int distance = lanes / 2; distance > 0; distance /= 2) {
      lowest = fminf(lowest, __shfl_xor_sync(kAllLanes, lowest, distance));
      highest = fmaxf(highest, __shfl_xor_sync(kAllLanes, highest, distance));
    }
    const auto rounded = [](float value) { return to_float(from_float<__half>(value)); };
    scale_and_zero[0] = rounded((highest - lowest) / top + lane_sum(zero_if_finite, lanes));
    scale_and_zero[1] = rounded(lowest);
  }

  __device__ void store_codes(char* to, const float (&values)[kPairs]) const {
    uint32_t halves[2] = {};
#pragma unroll
    for (int at = 0; at < kPairs; ++at) {
      const float code = fminf(fmaxf((values[at] - scale_and_zero[1]) / fmaxf(scale_and_zero[0], 0x1p-100f), 0), top);
      halves[at / 4] |= uint32_t(rintf(code)) << at % 4 * bits;
    }
    uint32_t* words = reinterpret_cast<uint32_t*>(to);
    words[0] = bits == 8 ? halves[0] : halves[0] | halves[1] << 16;
    if (bits == 8) words[1] = halves[1];
  }

  int bits;
  float top, scale_and_zero[2];
};

template <class T>
__global__ void __launch_bounds__(kThreads) rope_kernel(RopeArguments in) {
  const DeviceRow& row = in.rows.items[blockIdx.x];
  if (!row.block_tables) return;
  const KvCacheView cache = in.cache;
  const int block = row.block_tables[size_t(in.cache_group) * row.table_length + row.cache_position / cache.block_size];
  const int token = row.cache_position % cache.block_size;
  const int half = cache.head_size / 2, lanes = lanes_per_head(cache.head_size);
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  const int head = thread / lanes, first = thread % lanes * kPairs;
  const int first_value_head = in.head_count + cache.kv_head_count, heads = first_value_head + cache.kv_head_count;
  const bool is_query = head < in.head_count, is_value = head >= first_value_head;
  const bool active = head < heads && first < half;

  T* own = static_cast<T*>(in.qkv) + (size_t(blockIdx.x) * heads + head) * cache.head_size + first;
  float low[kPairs] = {}, high[kPairs] = {};
  if (active) {
    load(low, own);
    load(high, own + half);
  }
  RopeScratch& scratch = *reinterpret_cast<RopeScratch*>(shared_memory());
  fill_cos_sin(scratch.cos_sin, in.rope, row);
  __syncthreads();

  float squares = 0;
  if (in.query_norm || in.key_norm) {
    for (int at = 0; at < kPairs; ++at) squares += low[at] * low[at] + high[at] * high[at];
    squares = lane_sum(squares, lanes);
  }

  const bool is_query_or_key = active && !is_value;
  const T* norm = static_cast<const T*>(is_query ? in.query_norm : in.key_norm);
  if (is_query_or_key && norm) {
    const float scale = rsqrtf(squares / float(cache.head_size) + in.epsilon);
    scale_by(low, scale, norm + first);
    scale_by(high, scale, norm + half + first);
  }

  const int pairs = in.rope.pair_count;
  if (pairs > 0 && pairs < half) {
    float* unrotated = scratch.heads + threadIdx.x / lanes * lanes * 2 * kPairs;
    if (is_query_or_key) {
      store(unrotated + first, low);
      store(unrotated + half + first, high);
    }
    __syncthreads();
    if (is_query_or_key) {
      rotate_partial(low, first, unrotated, scratch.cos_sin, pairs);
      rotate_partial(high, half + first, unrotated, scratch.cos_sin, pairs);
    }
  } else if (pairs == half && is_query_or_key) {
    for (int at = 0; at < kPairs; ++at) {
      const float2 rotation = scratch.cos_sin[first + at];
      const float x = low[at], y = high[at];
      low[at] = x * rotation.x - y * rotation.y;
      high[at] = y * rotation.x + x * rotation.y;
    }
  }
  if (is_query_or_key) {
    store(own, low);
    store(own + half, high);
  }

  const int kv_head = head - (is_value ? first_value_head : in.head_count);
  if (cache.bits) {
    const HeadQuantizer scale(low, high, active, lanes, cache.bits);
    if (!active || is_query) return;
    char* run = cache.run_at(block, kv_head, token) + (is_value ? cache.keys_to_value_codes() : 0);
    char* codes = run + token % 16 * cache.code_bytes() + first * cache.bits / 8;
    scale.store_codes(codes, low);
    scale.store_codes(codes + cache.code_bytes() / 2, high);
    if (first == 0)
      store(reinterpret_cast<__half*>(run + 16 * cache.code_bytes()) + token % 16 * 2, scale.scale_and_zero);
    return;
  }
  if (!active || is_query) return;
  T* cached = static_cast<T*>(cache.data) + cache.keys_at(block, kv_head, token) +
              (is_value ? cache.keys_to_values() : 0) + first;
  store(cached, low);
  store(cached + half, high);
}

}  // namespace

void rope_and_cache(int format, const RopeArguments& arguments, cudaStream_t stream) {
  const int head_size = arguments.cache.head_size;
  const int threads = (arguments.head_count + 2 * arguments.cache.kv_head_count) * lanes_per_head(head_size);
  const Launch size{dim3(arguments.rows.count, ceil_div(threads, kThreads)), kThreads, sizeof(RopeScratch)};
  with_half_type(format, [&](auto type) { launch(rope_kernel<decltype(type)>, size, stream, arguments); });
}

}  // namespace lb::cuda

#include <cmath>

#include "cuda/attention_quantized.cuh"

namespace lb::cuda {
namespace {

__device__ Work work_of(const AttentionArguments& in, int index) {
  return {in.tasks[index / in.cache.kv_head_count], index % in.cache.kv_head_count, in.gqa_ratio};
}

__device__ size_t output_at(const AttentionArguments& in, const Work& work, int query) {
  const int size = in.cache.value_size();
  return work.head_at(query, in.gqa_ratio * in.cache.kv_head_count * size, size);
}

__device__ size_t partial_index(const AttentionArguments& in, const Work& work, int split, int query) {
  return size_t(work.task.first_partial + query * work.task.split_count + split) * in.cache.kv_head_count +
         work.kv_head;
}

// A query that saw no key gets zeros.
__device__ float inverse_or_zero(float sum) { return sum == 0 ? 0 : 1 / sum; }

template <class Tile>
__device__ void finish_prefill(const OnlineSoftmax<Tile>& state, const AttentionArguments& in, const Work& work,
                               int first_query) {
  using T = typename Tile::Value;
#pragma unroll
  for (int row = 0; row < 2 * Tile::kRowTiles; ++row) {
    const int tile = row / 2, half = row % 2, query = first_query + state.query_of(tile, half);
    const float sum = lane_sum(state.row_sum[tile][half], 4);
    if (query >= work.task.query_count) continue;
    const auto store_at = [&](auto* head) {
      state.store_row(head + Tile::slice_start(), tile, half, inverse_or_zero(sum),
                      in.cache.value_size() - Tile::slice_start());
    };
    if (work.task.split_count == 1) {
      store_at(static_cast<T*>(in.out) + output_at(in, work, query));
    } else {
      const size_t partial = partial_index(in, work, work.task.split, query);
      store_at(in.partial_outputs + partial * in.cache.value_size());
      if (lane_index() % 4 == 0 && Tile::slice_start() == 0)
        in.partial_lse[partial] = state.row_max[tile][half] + log2f(sum);
    }
  }
}

// Each warp's online softmax over its own keys, before the warps are merged.
template <class Tile>
struct WarpResults {
  static constexpr int kShares = Tile::kWarps / Tile::kSlices;

  float outputs[kShares][kDecodeQueries][Tile::kValueSize + 8];  // padded against bank conflicts
  float row_max[kShares][kDecodeQueries];
  float row_sum[kShares][kDecodeQueries];
};

template <class Tile>
__device__ void finish_decode(const OnlineSoftmax<Tile>& state, const AttentionArguments& in, const Work& work) {
  using T = typename Tile::Value;
  static_assert(sizeof(WarpResults<Tile>) <= 2 * Tile::kStageBytes);
  auto& results = *reinterpret_cast<WarpResults<Tile>*>(shared_memory());
  __syncthreads();  // the results take the place of the last keys and values
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int query = state.query_of(0, half), column = lane_index() % 4 * 2;
    const float sum = lane_sum(state.row_sum[0][half], 4);
    if (query >= work.task.query_count) continue;
    if (column == 0 && Tile::slice_start() == 0) {
      results.row_max[Tile::warp_share()][query] = state.row_max[0][half];
      results.row_sum[Tile::warp_share()][query] = sum;
    }
#pragma unroll
    for (int piece = 0; piece < Tile::kSliceSize / 8; ++piece) {
      const float pair[] = {state.outputs[0][piece][2 * half], state.outputs[0][piece][2 * half + 1]};
      store(&results.outputs[Tile::warp_share()][query][Tile::slice_start() + 8 * piece + column], pair);
    }
  }
  __syncthreads();

  for (int index = threadIdx.x; index < work.task.query_count * Tile::kValueSize; index += Tile::kThreads) {
    const int query = index / Tile::kValueSize, at = index % Tile::kValueSize;
    if (at >= in.cache.value_size()) continue;
    float max_score = -INFINITY, sum = 0, output = 0;
    for (int warp = 0; warp < WarpResults<Tile>::kShares; ++warp)
      max_score = fmaxf(max_score, results.row_max[warp][query]);
    for (int warp = 0; warp < WarpResults<Tile>::kShares; ++warp) {
      const float weight = fast_exp2(results.row_max[warp][query] - state.finite_max(max_score));
      sum += weight * results.row_sum[warp][query];
      output += weight * results.outputs[warp][query][at];
    }
    output *= inverse_or_zero(sum);
    if (work.task.split_count == 1) {
      static_cast<T*>(in.out)[output_at(in, work, query) + at] = from_float<T>(output);
    } else {
      const size_t partial = partial_index(in, work, work.task.split, query);
      in.partial_outputs[partial * in.cache.value_size() + at] = output;
      if (at == 0) in.partial_lse[partial] = max_score + log2f(sum);
    }
  }
}

template <class Tile>
__global__ void __launch_bounds__(Tile::kThreads, 1) attention_kernel(AttentionArguments in) {
  const Work work = work_of(in, blockIdx.x);
  if (work.task.query_count == 0) return;
  char* const stages = shared_memory();
  char* const queries = stages + Tile::kAllStageBytes;

  // The first key is rounded down to 16 only, which keeps it in the window's first block. Earlier blocks may be freed.
  const int earliest = work.position(0), latest = work.position(Tile::kQueries - 1);
  const int end = latest + (Tile::kPlain ? 0 : work.keys_ahead(in, latest)) + 1;
  const int origin = max(earliest + 1 - in.window, 0) / 16 * 16;
  const int all_tiles = (end - origin + Tile::kKeys - 1) / Tile::kKeys;
  const int begin = origin + all_tiles * work.task.split / work.task.split_count * Tile::kKeys;
  const int stop = origin + all_tiles * (work.task.split + 1) / work.task.split_count * Tile::kKeys;

  const auto codes_of = [stages](int stage) { return stages + Tile::kStageBytes + stage * Tile::kCodeStageBytes; };
  const auto fetch = [&](int stage, int first_key) {
    if constexpr (Tile::kQuantized) {
      fetch_codes<Tile>(codes_of(stage), in.cache, work, first_key, end);
    } else if constexpr (Tile::kLatent) {
      fetch_latents<Tile>(stages + stage * Tile::kStageBytes, in.cache, work, first_key, end);
    } else {
      fetch_keys_and_values<Tile>(stages + stage * Tile::kStageBytes, in.cache, work, first_key, end);
    }
    commit_copies();
  };
  if (begin < stop) {
    fetch_queries<Tile>(queries, in, work);
    fetch(0, begin);
  }

  OnlineSoftmax<Tile> state;
  const int first_query = Tile::kDecode ? 0 : Tile::warp_share() * Tile::kRowTiles * 16;
  const int warp_begin = Tile::kDecode ? Tile::warp_share() * Tile::kWarpKeys : 0;
  const int warp_stop = Tile::kDecode ? warp_begin + Tile::kWarpKeys : Tile::kKeys;
  if (!Tile::kPlain && in.sinks && work.task.split == 0 && warp_begin == 0)
    state.add_sinks(in.sinks, work, first_query);
  for (int first_key = begin, stage = 0; first_key < stop; first_key += Tile::kKeys, stage ^= 1) {
    wait_copies<0>();
    __syncthreads();  // this stage has arrived for every thread, and none still reads the other
    if (first_key + Tile::kKeys < stop) fetch(stage ^ 1, first_key + Tile::kKeys);
    if constexpr (Tile::kQuantized) {
      dequantize_tile<Tile>(stages, codes_of(stage), in.cache, first_key, end);
      __syncthreads();
    }
    if (first_query >= work.task.query_count) continue;

#pragma unroll 1
    for (int offset = warp_begin; offset < warp_stop && first_key + offset < end; offset += Tile::kWarpKeys) {
      const int key = first_key + offset;
      const char* keys = stages + (Tile::kQuantized ? 0 : stage) * Tile::kStageBytes + offset * Tile::kRowBytes;
      typename OnlineSoftmax<Tile>::Scores scores = {};
      state.qk_product(scores, queries + first_query * Tile::kRowBytes, keys);
      if (!Tile::kPlain && in.softcap > 0) state.apply_softcap(scores, in.softcap_factor);
      const bool all_visible = key + Tile::kWarpKeys - 1 <= earliest && end - 1 - key < in.window;
      if (!all_visible) state.mask(scores, in, work, first_query, key);
      state.softmax(scores, in.softmax_factor);
      state.pv_product(scores, keys + Tile::kKeysToValues + 2 * Tile::slice_start());
    }
  }

  if constexpr (Tile::kDecode) {
    finish_decode(state, in, work);
  } else {
    // The task is read again, so that its split takes no registers in the loop.
    finish_prefill(state, in, work_of(in, blockIdx.x), first_query);
  }
}

// Merges a task's splits, weighted by the softmax of their LSEs. One block per query, one thread per dimension.
template <class T>
__global__ void attention_merge_kernel(AttentionArguments in) {
  const Work work = work_of(in, blockIdx.x);
  const int query = blockIdx.y, at = threadIdx.x;
  if (query >= work.task.query_count) return;
  float max_score = -INFINITY, sum = 0, output = 0;
#pragma unroll 8
  for (int split = 0; split < work.task.split_count; ++split) {
    max_score = fmaxf(max_score, in.partial_lse[partial_index(in, work, split, query)]);
  }
#pragma unroll 8
  for (int split = 0; split < work.task.split_count; ++split) {
    const size_t partial = partial_index(in, work, split, query);
    const float weight = fast_exp2(in.partial_lse[partial] - max_score);
    sum += weight;
    output += weight * in.partial_outputs[partial * in.cache.value_size() + at];
  }
  static_cast<T*>(in.out)[output_at(in, work, query) + at] = from_float<T>(output / sum);
}

template <class T, int Size, class Use>
decltype(auto) with_cache_kind(const KvCacheView& cache, Use& use) {
  if (cache.bits) return use(Tiling<T, Size, false, true>{}, Tiling<T, Size, true, true>{});
  return use(Tiling<T, Size, false, false>{}, Tiling<T, Size, true, false>{});
}

// Calls `use` with the tilings for prefill and for decode. Their tasks are of the same size, plain or not.
template <class Use>
decltype(auto) with_tilings(int format, const KvCacheView& cache, bool plain, Use&& use) {
  return with_half_type(format, [&](auto type) {
    using T = decltype(type);
    if (cache.latent_size)
      return use(Tiling<T, kLatentTileSize, false, false>{}, Tiling<T, kLatentTileSize, true, false>{});
    if (cache.head_size <= 64) return with_cache_kind<T, 64>(cache, use);
    if (cache.head_size <= 128 && plain && !cache.bits)
      return use(Tiling<T, 128, false, false, true>{}, Tiling<T, 128, true, false>{});
    if (cache.head_size <= 128) return with_cache_kind<T, 128>(cache, use);
    if (cache.head_size <= 256) return with_cache_kind<T, 256>(cache, use);
    return with_cache_kind<T, 512>(cache, use);
  });
}

template <class Tile>
void allow_shared_memory() {
  check(cudaFuncSetAttribute(attention_kernel<Tile>, cudaFuncAttributeMaxDynamicSharedMemorySize, Tile::kSharedBytes),
        "loading the attention kernels");
}

template <class Tile>
int count_resident_blocks() {
  int per_processor = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_processor, attention_kernel<Tile>, Tile::kThreads,
                                                      Tile::kSharedBytes),
        "loading the attention kernels");
  return std::max(per_processor, 1) * device_attribute(cudaDevAttrMultiProcessorCount);
}

template <class Tile>
void run_tasks(AttentionArguments arguments, List<const AttentionTask> tasks, cudaStream_t stream) {
  arguments.tasks = tasks.items;
  const dim3 blocks(tasks.count * arguments.cache.kv_head_count);
  launch(attention_kernel<Tile>, {blocks, Tile::kThreads, Tile::kSharedBytes}, stream, arguments);
}

}  // namespace

AttentionGeometry prepare_attention(int format, const KvCacheView& cache) {
  const auto prepare = [](auto prefill, auto decode) {
    using Prefill = decltype(prefill);
    using Decode = decltype(decode);
    allow_shared_memory<Prefill>();
    allow_shared_memory<Decode>();
    return AttentionGeometry{Prefill::kQueries, count_resident_blocks<Prefill>(), count_resident_blocks<Decode>()};
  };
  with_tilings(format, cache, false, prepare);
  return with_tilings(format, cache, true, prepare);  // most models are plain
}

void attention(int format, AttentionArguments arguments, const AttentionTasks& tasks, cudaStream_t stream) {
  const bool capped = arguments.softcap > 0;
  arguments.softcap_factor = capped ? 2 * float(M_LOG2E) * arguments.scale / arguments.softcap : 0;
  arguments.softmax_factor = float(M_LOG2E) * (capped ? arguments.softcap : arguments.scale);
  with_tilings(format, arguments.cache, !capped && !arguments.sinks && !arguments.rows, [&](auto prefill, auto decode) {
    using Decode = decltype(decode);
    run_tasks<decltype(prefill)>(arguments, tasks.prefills, stream);
    run_tasks<Decode>(arguments, tasks.decodes, stream);
    arguments.tasks = tasks.merges.items;
    const dim3 blocks(tasks.merges.count * arguments.cache.kv_head_count, merge_queries(arguments.gqa_ratio));
    launch(attention_merge_kernel<typename Decode::Value>, {blocks, arguments.cache.value_size()}, stream, arguments);
  });
}

}  // namespace lb::cuda

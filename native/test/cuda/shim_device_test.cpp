#include <algorithm>

#include "ptx.cuh"
#include "test/cuda/shim_support.h"

using namespace lb::cuda;
using namespace lb::test;

namespace {

int* shared_ints() { return reinterpret_cast<int*>(shared_memory()); }

#ifdef LB_SHIM_ASAN
constexpr char kOutOfBounds[] = "use-after-poison";
#else
constexpr char kOutOfBounds[] = "a write out of bounds";
#endif

}  // namespace

TEST(shim_refuses_launches_past_the_limits) {
  const auto nothing = [] {};
  CHECK(fails("a grid of 0 x", [&] { launch(0, 32, 0, nothing); }));
  CHECK(fails("a grid of 1 x 65536", [&] { launch({1, 65536}, 32, 0, nothing); }));
  CHECK(fails("a block of 33 x 32", [&] { launch(1, {33, 32}, 0, nothing); }));
  CHECK(fails("of 49152 allowed", [&] { launch(1, 32, 49153, nothing); }));
  const auto allow = [&](int bytes) {
    cudaFuncSetAttribute(run_body<std::decay_t<decltype(nothing)>>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes);
  };
  CHECK(fails("no block can have", [&] { allow(101377); }));
  allow(101376);
  launch(1, 1024, 101376, nothing);
  CHECK(finished());
}

TEST(shim_names_divergent_barriers_and_warps) {
  CHECK(fails("a divergent barrier: thread 0 is at shim_device_test.cpp:", [] {
    launch(1, 64, 0, [] {
      if (threadIdx.x < 32) __syncthreads();
    });
  }));
  // Apart from the macro, in which both would have one line number.
  const auto two_barriers = [] {
    if (threadIdx.x % 2) return __syncthreads();
    __syncthreads();
  };
  CHECK(fails("a divergent barrier", [&] { launch(1, 32, 0, two_barriers); }));
  CHECK(fails("a divergent warp", [] {
    launch(1, 32, 0, [] {
      if (threadIdx.x > 0) __shfl_xor_sync(~0u, 1, 1);
    });
  }));
  CHECK(fails("lacks some of its 32 lanes", [] { launch(1, 48, 0, [] { __syncwarp(); }); }));
}

TEST(shim_catches_bad_addresses_in_kernels) {
  int on_stack = 0;
  std::vector<int> on_heap(1);
  for (int* host : {&on_stack, on_heap.data()}) {
    CHECK(fails("holds a host pointer", [&] { launch(1, 1, 0, [host] { *host = 1; }); }));
  }
  int* device = on_device();
  CHECK(fails("holds a freed pointer", [&] {
    cudaFree(device);
    launch(1, 1, 0, [device] { *device = 1; });
  }));
  CHECK(fails(kOutOfBounds, [&] { launch(1, 65, 0, [device] { device[threadIdx.x] = 1; }); }));
  CHECK(fails(kOutOfBounds, [&] { launch(1, 1, 0, [device] { device[-1] = 1; }); }));
  CHECK(fails(kOutOfBounds, [&] { launch(1, 33, 128, [] { shared_ints()[threadIdx.x] = 1; }); }));

  const auto copy = [device](int to, int from) {
    launch(1, 1, 64, [=] { copy_async(shared_ints() + to, device + from, true); });
  };
  CHECK(fails("the target of cp.async is outside shared memory", [&] { copy(16, 0); }));
  CHECK(fails("the target of cp.async is not aligned", [&] { copy(2, 0); }));
  CHECK(fails("the source of cp.async is out of bounds", [&] { copy(0, 64); }));
  CHECK(fails("the source of cp.async is not aligned", [&] { copy(0, 2); }));
  CHECK(fails("a row of ldmatrix is not aligned", [] {
    launch(1, 32, 1024, [] {
      uint32_t matrices[4];
      ldmatrix(matrices, shared_memory() + 8 * threadIdx.x);
    });
  }));
#ifdef LB_SHIM_UBSAN
  CHECK(fails("misaligned address", [&] {
    launch(1, 1, 0, [device] { *reinterpret_cast<uint4*>(device + 2) = *reinterpret_cast<uint4*>(device + 8); });
  }));
#endif
}

TEST(shim_poisons_new_memory_and_each_blocks_shared_memory) {
  float *device = on_device<float>(), *seen = pinned<float>();
  launch(4, 1, 4, [=] {
    float* shared = reinterpret_cast<float*>(shared_memory());
    seen[blockIdx.x] = *shared;
    seen[4 + blockIdx.x] = device[blockIdx.x];
    *shared = 1;
  });
  CHECK(finished() && std::all_of(seen, seen + 8, [](float value) { return std::isnan(value); }));
}

TEST(shim_shows_a_missing_barrier_between_lanes_warps_or_blocks) {
  int* seen = pinned(256);
  const auto wrong_reads = [seen](unsigned distance, bool barrier) {
    launch(1, 256, 1024, [=] {
      shared_ints()[threadIdx.x] = 7;
      if (barrier) __syncthreads();
      seen[threadIdx.x] = shared_ints()[threadIdx.x ^ distance];
    });
    CHECK(finished());
    return 256 - std::count(seen, seen + 256, 7);
  };
  for (unsigned distance : {1, 32}) CHECK(wrong_reads(distance, false) == 128 && wrong_reads(distance, true) == 0);

  seen[0] = 0;
  launch(40, 1, 0, [seen] { seen[1 + atomicAdd(seen, 1)] = int(blockIdx.x); });
  CHECK(finished() && seen[0] == 40 && !std::is_sorted(seen + 1, seen + 41));
}

TEST(shim_delivers_async_copies_only_at_their_wait) {
  int *source = pinned(), *seen = pinned();
  std::fill_n(source, 64, 7);
  launch(1, 1, 48, [=] {
    int *shared = shared_ints(), *next = seen;
    const auto look = [&] {
      for (int piece = 0; piece < 3; ++piece) *next++ = shared[4 * piece];
    };
    std::fill_n(shared, 12, 5);
    copy_async(shared, source, true);
    commit_copies();
    copy_async(shared + 4, source, false);
    commit_copies();
    copy_async(shared + 8, source, true);  // never committed
    look();
    wait_copies<1>();
    look();
    wait_copies<0>();
    look();
  });
  CHECK(finished() && std::vector<int>(seen, seen + 9) == std::vector<int>{-1, -1, -1, 7, -1, -1, 7, 0, -1});
}

TEST(shim_shuffles_between_the_documented_lanes) {
  int* seen = pinned(2 * 64);
  launch(1, 64, 0, [seen] {
    const int own = int(threadIdx.x);
    seen[own] = __shfl_sync(~0u, own, 35);
    seen[64 + own] = __shfl_xor_sync(~0u, own, 5);
  });
  CHECK(finished());
  for (int own = 0; own < 64; ++own) {
    CHECK(seen[own] == own / 32 * 32 + 3 && seen[64 + own] == (own ^ 5));
  }
}

// The usual recipe: a row-major A through ldmatrix, and a row-major B through its transposed form.
TEST(shim_multiplies_matrices_through_ldmatrix_and_mma) {
  const auto a = [](int row, int depth) { return float((row * 7 + depth * depth) % 11); };
  const auto b = [](int depth, int column) { return float((depth * 5 + column * column * 3) % 13); };
  float* product = pinned<float>(256);
  launch(1, 32, 1024, [=] {
    __half* shared = reinterpret_cast<__half*>(shared_memory());
    const int lane = int(threadIdx.x), own_row = lane % 16 * 16 + lane / 16 * 8;
    for (int at = lane; at < 256; at += 32) {
      shared[at] = __float2half_rn(a(at / 16, at % 16));
      shared[256 + at] = __float2half_rn(b(at / 16, at % 16));
    }
    __syncwarp();
    uint32_t left[4], right[4];
    ldmatrix(left, shared + own_row);
    ldmatrix_transposed(right, shared + 256 + own_row);
    for (int half = 0; half < 2; ++half) {
      float sums[4] = {1, 1, 1, 1};
      mma<__half>(sums, left, right[2 * half], right[2 * half + 1]);
      for (int at = 0; at < 4; ++at)
        product[(lane / 4 + at / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + at % 2] = sums[at];
    }
  });
  CHECK(finished());
  for (int at = 0; at < 256; ++at) {
    float expected = 1;
    for (int depth = 0; depth < 16; ++depth) expected += a(at / 16, depth) * b(depth, at % 16);
    CHECK(product[at] == expected);
  }
}

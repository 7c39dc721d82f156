// Prints this machine's multiply-add peaks and read bandwidth as JSON. Each is the best of several tries, and the
// bandwidth the best of several ways to read, since a limit that an engine can beat is no limit.
#include <sched.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

#include "cpu/integer_dot.h"
#include "cpu/pages.h"
#include "cpu/tile.h"

using namespace lb::cpu;

namespace {

constexpr int kChains = kRegisters * 3 / 4, kRounds = 5'000'000, kTries = 8;

std::atomic<float> sink;  // keeps the loops from being optimised away

// Linux may leave a new thread on a busy core for longer than a try lasts, which would halve the result. But the
// first cores by number may be SMT siblings, so only every other try is pinned.
void pin_to_core([[maybe_unused]] int thread) {
#ifdef __linux__
  cpu_set_t allowed, own;
  sched_getaffinity(0, sizeof allowed, &allowed);
  CPU_ZERO(&own);
  for (int cpu = 0, left = thread % CPU_COUNT(&allowed); left >= 0; ++cpu) {
    if (CPU_ISSET(cpu, &allowed) && left-- == 0) CPU_SET(cpu, &own);
  }
  sched_setaffinity(0, sizeof own, &own);
#endif
}

template <class Work>
double best_seconds(int threads, int tries, Work work) {
  double best = INFINITY;
  for (int attempt = 0; attempt < tries; ++attempt) {
    const auto start = std::chrono::steady_clock::now();
    std::vector<std::thread> team;
    for (int thread = 0; thread < threads; ++thread) {
      team.emplace_back([&, thread] {
        if (attempt % 2 == 0) pin_to_core(thread);
        sink = work(thread);
      });
    }
    for (std::thread& member : team) member.join();
    best = std::min(best, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return best;
}

double flops(int threads) {
  const double seconds = best_seconds(threads, kTries, [](int thread) {
    Vec sums[kChains];
    for (int chain = 0; chain < kChains; ++chain) sums[chain] = splat(float(chain));
    const Vec factor = splat(0.5f), term = splat(float(thread + 1));
    for (int round = 0; round < kRounds; ++round) {
      LB_UNROLL
      for (int chain = 0; chain < kChains; ++chain) sums[chain] = lb::cpu::fma(sums[chain], factor, term);
    }
    Vec total{};
    LB_UNROLL
    for (int chain = 0; chain < kChains; ++chain) total += sums[chain];
    return sum_lanes(total);
  });
  return 2.0 * kLanes * kChains * kRounds * threads / seconds;
}

double short_flops(int threads) {
#ifdef LB_INT16_GEMM
  const double seconds = best_seconds(threads, kTries, [](int thread) {
    Bits sums[kChains / 2][2] = {};
    // One factor comes from memory, as in a product: there is no register left to keep it in.
    const std::vector<int32_t> inputs(kChains / 2, thread + 0x12345678);
    const Bits factors[] = {Bits{} + inputs[0], Bits{} - inputs[0]};
    for (int round = 0; round < kRounds; ++round) {
      const int32_t* input = inputs.data();
      advance(input, 0);
      LB_UNROLL
      for (auto& two : sums) add_pairs(two, Bits{} + *input++, factors);
    }
    return float(sums[0][0][0]);
  });
  return 4.0 * kLanes * kChains * kRounds * threads / seconds;
#else
  return flops(threads);
#endif
}

template <int Streams, int Ahead, int Locality = 3>
double bytes_per_second(const Pages& memory, int threads) {
  // Streams an odd number of lines apart fall in different cache sets.
  const size_t length = ((memory.size() / size_t(threads * Streams * kCacheLine) - 1) | 1) * kCacheLine;
  const double seconds = best_seconds(threads, 2, [&](int thread) {
    const char* start = memory.data() + size_t(thread * Streams) * length;
    Bits seen{};
    for (const char* at = start; at < start + length; at += kCacheLine) {
      LB_UNROLL
      for (int stream = 0; stream < Streams; ++stream) {
        if (Ahead > 0) __builtin_prefetch(at + stream * length + Ahead, 0, Locality);
        seen |= load_as<Bits>(at + stream * length);  // one load brings in the whole line
      }
    }
    return float(seen[0]);
  });
  return double(length) * Streams * threads / seconds;
}

template <int... Streams>
double bandwidth(int threads) {
  const Pages memory(size_t{1} << 30);
  std::memset(memory.data(), 1, memory.size());
  return std::max({bytes_per_second<Streams, 0>(memory, threads)...,
                   bytes_per_second<Streams, 2048 / Streams>(memory, threads)...,
                   bytes_per_second<Streams, 2048 / Streams, 0>(memory, threads)...});
}

}  // namespace

int main(int argc, char** argv) {
  const int threads = argc == 2 ? std::atoi(argv[1]) : 0;
  if (threads < 1) {
    std::fputs("usage: limits THREADS\n", stderr);
    return 2;
  }
  std::printf("{\"flops\": %.0f, \"shortFlops\": %.0f, \"bytesPerS\": %.0f}\n", flops(threads), short_flops(threads),
              bandwidth<1, 2, 4, 8, 16>(threads));
}

// How a GEMM is split among threads, for any weight format.
#pragma once

#include "cpu/integer_dot.h"
#include "cpu/matrix.h"

namespace lb::cpu {

// The prefetch distance, summed over the panels that a thread reads side by side.
constexpr size_t kStreamBytesAhead = 2048;

// For weights that a step reads once. On Zen the non-temporal hint keeps them from evicting the KV cache and the
// scheduler's code from L3.
template <size_t Bytes>
LB_INLINE void prefetch_streamed(const char* start) {
#ifdef LB_ZEN_AVX512
  LB_UNROLL
  for (size_t line = 0; line < Bytes; line += kCacheLine) __builtin_prefetch(start + line, 0, 0);
#else
  prefetch<Bytes>(start);
#endif
}

// The start of a thread's share of the next GEMM, up to what fits beside the activations in an L2 cache.
inline void prefetch_next(ThreadPool& pool, int thread, const PanelSpan* next, int side_by_side) {
  constexpr size_t kMostBytes = 384 << 10;
  if (!next) return pool.prefetch_while_waiting(thread, {});
  const int spacing = next->count / side_by_side, tasks = spacing + next->count % side_by_side;
  const size_t apart = next->bytes_each * size_t(spacing);
  const size_t bytes = std::min(apart / size_t(pool.size()), kMostBytes / size_t(side_by_side));
  pool.prefetch_while_waiting(
      thread, {next->data + size_t(pool.first_task(thread, tasks)) * next->bytes_each, apart, bytes, side_by_side});
}

// For a few rows, where memory is the limit: reading Panels side by side keeps more loads in flight. Calls
// stream(count as a constant, first panel, panels from one to the next).
template <int Panels, class Stream>
void stream_panels(ThreadPool& pool, const Matrix& matrix, const Stream& stream) {
  const int panels = matrix.panel_count(), spacing = panels / Panels;
  const PanelSpan* next = matrix.predict_next();
  pool.run(spacing + panels % Panels, [&](int task, int thread) {
    prefetch_next(pool, thread, next, Panels);
    if (task < spacing) return stream(std::integral_constant<int, Panels>{}, task, spacing);
    stream(std::integral_constant<int, 1>{}, spacing * Panels + task - spacing, 0);
  });
}

// For more rows, where arithmetic is the limit: a block of tiles stays in cache while panels pass by. Calls
// multiply(panel, the block's tiles).
template <class Multiply>
void for_each_block(ThreadPool& pool, const Matrix& matrix, const RowTiles& tiles, int most_in_block,
                    const Multiply& multiply) {
  const RowTiles blocks(tiles.count(), most_in_block);
  const int panels = matrix.panel_count();
  const PanelSpan* next = matrix.predict_next();
  pool.run(blocks.count() * panels, [&](int task, int thread) {
    prefetch_next(pool, thread, blocks.count() == 1 ? next : nullptr, 1);
    multiply(task % panels, blocks[task / panels]);
  });
}

}  // namespace lb::cpu

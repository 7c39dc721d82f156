// How a GEMM is split among threads, for any weight format.
#pragma once

#include "cpu/matrix.h"

namespace lb::cpu {

// The prefetch distance, summed over the panels that a thread reads side by side.
constexpr size_t kStreamBytesAhead = 2048;

// For a few rows, where memory is the limit: reading Panels side by side keeps more loads in flight. Calls
// stream(count as a constant, first panel, panels from one to the next).
template <int Panels, class Stream>
void stream_panels(ThreadPool& pool, const Matrix& matrix, const Stream& stream) {
  const int panels = matrix.panel_count(), spacing = panels / Panels;
  pool.run(spacing + panels % Panels, [&](int task, int) {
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
  pool.run(blocks.count() * panels, [&](int task, int) { multiply(task % panels, blocks[task / panels]); });
}

}  // namespace lb::cpu

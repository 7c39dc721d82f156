// How a product is shared among threads, whatever its weights are kept as.
#pragma once

#include "cpu/matrix.h"

namespace lb::cpu {

// Of a thread's streams together.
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

// Rows cut into the fewest tiles, as even as can be.
class RowTiles {
 public:
  RowTiles(int rows, int most_in_tile) : rows_(rows), count_(ceil_div(rows, most_in_tile)) {}

  int count() const { return count_; }
  Span operator[](int tile) const { return {edge(tile), edge(tile + 1) - edge(tile)}; }

  // For more rows, where arithmetic is the limit: a block of tiles stays in cache while panels pass by. Calls
  // multiply(panel, the block's tiles).
  template <class Multiply>
  void for_each_block(ThreadPool& pool, const Matrix& matrix, int most_in_block, const Multiply& multiply) const {
    const int blocks = ceil_div(count_, most_in_block), panels = matrix.panel_count();
    pool.run(blocks * panels, [&](int task, int) {
      const int first = task / panels * count_ / blocks;
      multiply(task % panels, Span{first, (task / panels + 1) * count_ / blocks - first});
    });
  }

 private:
  int edge(int64_t tile) const { return int(tile * rows_ / count_); }

  const int rows_, count_;
};

}  // namespace lb::cpu

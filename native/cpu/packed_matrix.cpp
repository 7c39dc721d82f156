#include "cpu/packed_matrix.h"

#include <algorithm>

namespace lb::cpu {
namespace {

template <class To, class From>
To convert(From value) {
  if constexpr (std::is_same_v<To, From>) {
    return value;
  } else {
    return narrow<To>(widen(value));
  }
}

}  // namespace

PackedMatrix::PackedMatrix(int rows, int columns, int format, Epilogue epilogue, Arena& arena, ThreadPool& pool)
    : rows_(rows), columns_(columns), format_(format), epilogue_(epilogue), pool_(pool) {
  const size_t value_bytes = with_type(format, [](auto type) { return sizeof type; });
  data_ = arena.allocate(size_t(panel_count()) * panel_size() * value_bytes);
}

size_t PackedMatrix::offset_of(int row) const {
  const int output = row % outputs();
  int place = output % outputs_per_panel() + row / outputs() * outputs_per_panel();
  if (format_ == LB_BF16) {
    // Two vectors are interleaved, as load_panel_vector expects.
    const int vector = place / kLanes, lane = place % kLanes;
    place = vector / 2 * 2 * kLanes + 2 * lane + vector % 2;
  }
  return size_t(output / outputs_per_panel()) * panel_size() + size_t(place);
}

void PackedMatrix::write(const lb_slab& slab, const void* data) {
  const size_t row_step = slab.transposed ? 1 : size_t(slab.columns);
  const size_t column_step = slab.transposed ? size_t(slab.rows) : 1;
  constexpr int kRowsPerTask = 16;
  with_type(format_, [&](auto stored_type) {
    with_type(slab.format, [&](auto source_type) {
      using Stored = decltype(stored_type);
      using Source = decltype(source_type);
      pool_.run(ceil_div(slab.rows, kRowsPerTask), [&](int task, int) {
        const int first = task * kRowsPerTask, count = std::min(kRowsPerTask, slab.rows - first);
        size_t offsets[kRowsPerTask];
        for (int row = 0; row < count; ++row) offsets[row] = offset_of(slab.first_row + first + row);
        const Source* from = static_cast<const Source*>(data) + size_t(first) * row_step;
        Stored* to = reinterpret_cast<Stored*>(data_) + size_t(slab.first_column) * kPanelWidth;
        // A cache line's worth of columns at a time keeps both sides of the transposition in the first cache.
        for (int start = 0; start < slab.columns; start += 32) {
          const size_t end = size_t(std::min(start + 32, slab.columns));
          for (int row = 0; row < count; ++row) {
            for (size_t column = size_t(start); column < end; ++column) {
              to[offsets[row] + column * kPanelWidth] =
                  convert<Stored>(from[size_t(row) * row_step + column * column_step]);
            }
          }
        }
      });
    });
  });
}

void PackedMatrix::add_row_to(float* out, int row) const {
  with_type(format_, [&](auto type) {
    const auto* values = panel<decltype(type)>(0) + offset_of(row);
    for (int column = 0; column < columns_; ++column) out[column] += widen(values[size_t(column) * kPanelWidth]);
  });
}

}  // namespace lb::cpu

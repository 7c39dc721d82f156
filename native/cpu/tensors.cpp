#include "cpu/tensors.h"

#include <algorithm>

#include "graph/numbers.h"

namespace lb::cpu {

RowSpan FloatRows::reshape(int rows, int width) {
  // An odd number of cache lines from row to row puts a tile's rows in different cache sets.
  const size_t stride = size_t(round_up(width, kColumnPadding)) + 16;
  pages_.reserve(size_t(rows) * stride * sizeof(float));
  rows_ = rows;
  width_ = width;
  stride_ = stride;
  return span();
}

void FloatRows::assign(const std::vector<float>& values) {
  resize(int(values.size() / size_t(width_)));
  for (int row = 0; row < rows_; ++row) std::copy_n(&values[size_t(row) * size_t(width_)], width_, span().row(row));
}

std::vector<float> FloatRows::values() const {
  std::vector<float> values;
  for (int row = 0; row < rows_; ++row) values.insert(values.end(), span().row(row), span().row(row) + width_);
  return values;
}

void FloatVector::write(const lb_slab& slab, const void* data) {
  with_type(slab.format, [&](auto type) {
    const auto* source = static_cast<const decltype(type)*>(data);
    for (int row = 0; row < slab.rows; ++row) values_[size_t(slab.first_row + row)] = widen(source[row]);
  });
}

}  // namespace lb::cpu

#pragma once

#include "cpu/pages.h"
#include "cpu/thread_pool.h"
#include "cpu/tile.h"
#include "model/backend.h"

namespace lb::cpu {

constexpr int kPanelWidth = kTileVectors * kLanes;

// A matrix in its stored width, cut into panels of kPanelWidth rows. A panel is [columns][kPanelWidth], so a product
// reads it front to back and needs no sum across lanes. A gated matrix's panel is half gate rows, half their up rows.
class PackedMatrix final : public Weight {
 public:
  PackedMatrix(int rows, int columns, int format, Epilogue epilogue, Arena& arena, ThreadPool& pool);

  void write(const lb_slab& slab, const void* data) override;
  // out += the row: an embedding is looked up in the same copy that a tied head multiplies by.
  void add_row_to(float* out, int row) const;

  int columns() const { return columns_; }
  int format() const { return format_; }
  Epilogue epilogue() const { return epilogue_; }
  int outputs() const { return gated() ? rows_ / 2 : rows_; }
  int outputs_per_panel() const { return gated() ? kPanelWidth / 2 : kPanelWidth; }
  int panel_count() const { return ceil_div(outputs(), outputs_per_panel()); }
  size_t panel_size() const { return size_t(columns_) * kPanelWidth; }

  template <class T>
  const T* panel(int index) const {
    return reinterpret_cast<const T*>(data_) + size_t(index) * panel_size();
  }

 private:
  bool gated() const { return epilogue_ == Epilogue::kGatedActivation; }
  size_t offset_of(int row) const;

  const int rows_, columns_, format_;
  const Epilogue epilogue_;
  ThreadPool& pool_;
  char* data_;
};

// Vector `index` of the kPanelWidth values that a panel has for one column.
template <class T>
LB_INLINE Vec load_panel_vector(const T* column, int index) {
  if constexpr (std::is_same_v<T, BF16>) {
    const BF16* pair = column + index / 2 * 2 * kLanes;
    return index % 2 == 0 ? load_even(pair) : load_odd(pair);
  } else {
    return load(column + index * kLanes);
  }
}

}  // namespace lb::cpu

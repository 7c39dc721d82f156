#pragma once

#include "cpu/pages.h"
#include "cpu/thread_pool.h"
#include "cpu/tile.h"
#include "model/backend.h"

namespace lb::cpu {

constexpr int kPanelWidth = kTileVectors * kLanes;

// A matrix in its stored width, cut into panels of kPanelWidth rows. A panel is [columns][kPanelWidth], so a product
// reads it front to back and needs no sum across lanes. A gated matrix's panel is half gate rows, half their up rows.
//
// bf16 is kept as f16 times a power of two for each row, because widening f16 leaves the multiply-add units free and
// widening bf16 does not. That is exact for every weight within 2^-32 of its row's largest.
class PackedMatrix final : public Weight {
 public:
  PackedMatrix(int rows, int columns, int format, Epilogue epilogue, Arena& arena, ThreadPool& pool);

  void write(const lb_slab& slab, const void* data) override;
  // out += the row: an embedding is looked up in the same copy that a tied head multiplies by.
  void add_row_to(float* out, int row) const;

  int columns() const { return columns_; }
  Epilogue epilogue() const { return epilogue_; }
  bool gated() const { return epilogue_ == Epilogue::kGatedActivation; }
  int outputs() const { return gated() ? rows_ / 2 : rows_; }
  int outputs_per_panel() const { return gated() ? kPanelWidth / 2 : kPanelWidth; }
  int panel_count() const { return ceil_div(outputs(), outputs_per_panel()); }

  // Calls `use` with a value of the type that panels hold.
  template <class Use>
  void with_stored_type(Use&& use) const {
    wide_ ? use(float{}) : use(F16{});
  }

  // A panel's values are followed by its rows' scales, so that one stream brings in both.
  size_t panel_bytes() const { return values_bytes_ + round_up(kPanelWidth * sizeof(float), kCacheLine); }
  template <class T>
  T* panel(int index) const {
    return reinterpret_cast<T*>(data_ + size_t(index) * panel_bytes());
  }
  float* scales(int index) const { return reinterpret_cast<float*>(panel<char>(index) + values_bytes_); }

 private:
  struct Place {
    int panel, lane;
  };

  Place place_of(int row) const;
  template <class Stored, class Source>
  void pack(const lb_slab& slab, const Source* source);

  const int rows_, columns_;
  const bool wide_;
  const Epilogue epilogue_;
  const size_t values_bytes_;
  ThreadPool& pool_;
  char* const data_;
};

}  // namespace lb::cpu

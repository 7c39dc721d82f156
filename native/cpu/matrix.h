#pragma once

#include "cpu/tensors.h"
#include "cpu/thread_pool.h"
#include "cpu/tile.h"

namespace lb::cpu {

constexpr int kPanelWidth = kTileVectors * kLanes;

// What a rank's matrices share.
struct Workspace {
  explicit Workspace(const Config& rank_config) : config(rank_config), pool(rank_config.threads) {}

  const Config& config;
  ThreadPool pool;
  Arena arena;
  Pages rounded_inputs;
};

// A matrix cut into panels of kPanelWidth rows. A panel is stored by columns, so a product reads it front to back and
// needs no sum across lanes. A gated matrix's panel is half gate rows, half their up rows.
class Matrix : public Weight {
 public:
  // out = epilogue(in * matrix' + bias). `bias` may be null.
  virtual void multiply(RowSpan out, RowSpan in, const float* bias) const = 0;
  // out += the row: an embedding is looked up in the same copy that a tied head multiplies by.
  virtual void add_row_to(float* out, int row) const = 0;

  int columns() const { return columns_; }
  int outputs_per_panel() const { return gated() ? kPanelWidth / 2 : kPanelWidth; }
  int panel_count() const { return ceil_div(outputs(), outputs_per_panel()); }

  // A panel's values are followed by its rows' scales, so that one stream brings in both.
  size_t panel_bytes() const { return values_bytes_ + round_up(kPanelWidth * sizeof(float), kCacheLine); }
  template <class T>
  T* panel(int index) const {
    return reinterpret_cast<T*>(data_ + size_t(index) * panel_bytes());
  }

  // The results' cache lines may be in memory or on another core, and a store that waits holds up all behind it.
  void prefetch_results(RowSpan out, int index) const {
    for (int row = 0; row < out.rows; ++row) {
      const float* first = out.row(row) + index * outputs_per_panel();
      for (int at = 0; at < outputs_per_panel(); at += kCacheLine / sizeof(float)) __builtin_prefetch(first + at, 1);
    }
  }

  // Scales one panel's sums, adds the bias and applies the epilogue.
  void finish(const float* sums, size_t stride, RowSpan out, int index, const float* bias) const;

 protected:
  struct Place {
    int panel, lane;
  };

  Matrix(int rows, int columns, Epilogue epilogue, size_t values_bytes, Workspace& workspace);

  // Writes panels whose lines have a Word for each row. encode(words, values, count) makes a row's words from its
  // values, which zeros pad to a multiple of 32 and which it may overwrite, and gives the row's scale. In packing.h.
  template <class Word, class Encode>
  void pack(const lb_slab& slab, const void* data, const Encode& encode);

  Place place_of(int row) const;
  float* scales(int index) const { return reinterpret_cast<float*>(panel<char>(index) + values_bytes_); }

  Workspace& workspace_;

 private:
  bool gated() const { return epilogue_ == Epilogue::kGatedActivation; }
  int outputs() const { return gated() ? rows_ / 2 : rows_; }

  const int rows_, columns_;
  const Epilogue epilogue_;
  const size_t values_bytes_;
  char* const data_;
};

inline const Matrix& matrix(const Weight& weight) { return static_cast<const Matrix&>(weight); }

// `bits` is 0 for floats.
std::unique_ptr<Matrix> make_matrix(int rows, int columns, Epilogue epilogue, int bits, Workspace& workspace);

}  // namespace lb::cpu

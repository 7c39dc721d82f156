#pragma once

#include <deque>

#include "cpu/tensors.h"
#include "cpu/thread_pool.h"
#include "cpu/tile.h"

namespace lb::cpu {

constexpr int kPanelWidth = kTileVectors * kLanes;

// Where a matrix is in memory, and which was multiplied after it.
struct PanelSpan {
  char* data;
  size_t bytes_each;
  int count;
  const PanelSpan *last_next = nullptr, *predicted_next = nullptr;
};

// What a rank's matrices share.
struct Workspace {
  explicit Workspace(int threads) : pool(threads) {}

  ThreadPool pool;
  Arena arena;
  Pages rounded_inputs;
  std::deque<PanelSpan> matrices;
  PanelSpan* last_multiplied = nullptr;
};

// What is fused into the end of a GEMM.
struct Epilogue {
  const float* bias = nullptr;
  int activation = LB_IDENTITY;
  float swiglu_limit = 0, swiglu_alpha = 0;  // as in lb_moe_op
};

// A matrix cut into panels of kPanelWidth rows. A panel is stored by columns, so a GEMM reads it front to back and
// needs no sum across lanes. A gated matrix's panel is half gate rows, half their up rows.
class Matrix : public Weight {
 public:
  // out = activation(in * matrix' + bias).
  virtual void multiply(RowSpan out, RowSpan in, const Epilogue& epilogue) const = 0;
  // out += the row: an embedding is looked up in the same copy that a tied head multiplies by.
  virtual void add_row_to(float* out, int row) const = 0;

  int columns() const { return spec_.columns; }
  int outputs_per_panel() const { return spec_.gated ? kPanelWidth / 2 : kPanelWidth; }
  int panel_count() const { return ceil_div(spec_.outputs(), outputs_per_panel()); }

  // A panel's values are followed by its rows' scales, so that one stream brings in both.
  size_t panel_bytes() const { return round_up(values_bytes_ + kPanelWidth * sizeof(float), kCacheLine); }
  template <class T>
  T* panel(int index) const {
    return reinterpret_cast<T*>(panels_.data + size_t(index) * panel_bytes());
  }

  // The results' cache lines may be in memory or on another core, and a store that waits holds up all behind it.
  void prefetch_results(RowSpan out, int index) const {
    const int count = outputs_per_panel();
    for (int row = 0; row < out.rows; ++row) {
      LB_UNROLL
      for (int at = 0; at < kPanelWidth; at += kCacheLine / sizeof(float)) {
        if (at < count) __builtin_prefetch(out.row(row) + index * count + at, 1);
      }
    }
  }

  // Called for each GEMM. Gives the matrix that followed this one the last two times, if it was the same one.
  const PanelSpan* predict_next() const;

  // Scales one panel's sums, and applies the epilogue.
  void finish(const float* sums, size_t stride, RowSpan out, int index, const Epilogue& epilogue) const;

 protected:
  struct Place {
    int panel, lane;
  };

  Matrix(const MatrixSpec& spec, size_t values_bytes, Workspace& workspace);

  // Writes panels whose lines have a Word for each row. encode(words, values, count) makes a row's words from its
  // values, which zeros pad to a multiple of 32 and which it may overwrite, and gives the row's scale. In packing.h.
  template <class Word, class Encode>
  void pack(const lb_slab& slab, const void* data, const Encode& encode);

  Place place_of(int row) const;
  float* scales(int index) const { return reinterpret_cast<float*>(panel<char>(index) + values_bytes_); }

  Workspace& workspace_;
  const MatrixSpec spec_;

 private:
  const size_t values_bytes_;
  PanelSpan& panels_;
};

inline const Matrix& matrix(const Weight& weight) { return static_cast<const Matrix&>(weight); }

std::unique_ptr<Matrix> make_matrix(const MatrixSpec& spec, Workspace& workspace);

}  // namespace lb::cpu

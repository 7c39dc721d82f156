#pragma once

#include <map>
#include <utility>

#include "model/backend.h"

namespace lb {

// Owns a model's weights, finds them by their ABI names, and knows whether all have been written.
class WeightStore {
 public:
  explicit WeightStore(Backend& backend) : backend_(backend) {}

  const Weight* add_matrix(lb_weight name, int layer, int rows, int columns, Epilogue epilogue = Epilogue::kNone);
  const Weight* add_vector(lb_weight name, int layer, int size);

  void write(const lb_slab& slab, const void* data);
  bool complete() const { return incomplete_ == 0; }

 private:
  struct Entry {
    std::unique_ptr<Weight> weight;
    int rows, columns, unwritten_rows;
  };

  const Weight* add(lb_weight name, int layer, int rows, int columns, std::unique_ptr<Weight> weight);

  Backend& backend_;
  std::map<std::pair<int, int>, Entry> entries_;
  int incomplete_ = 0;
};

}  // namespace lb
